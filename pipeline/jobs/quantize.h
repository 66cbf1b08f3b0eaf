// The jobs that write a GGUF file.
#pragma once

#include <array>

#include "models/mix.h"
#include "pipeline/jobs/resources.h"
#include "pipeline/quantize/quantize.h"
#include "pipeline/text_input.h"

namespace tileq {

// With none of them, the result is one file.
struct SplitOptions {
  double shard_bytes = 0;
  int64_t shard_tensors = 0;
  bool keep_split = false;
};

// Each field is explained where it is listed, in quantize_options.cpp.
struct QuantizeOptions {
  std::string input{};
  std::string output{};
  std::string type{};
  RunOptions run{};
  bool dry_run = false;
  bool resume = false;
  bool repack = false;
  std::vector<std::string> repack_patterns{};

  std::string engine{};  // Empty to go by the types.
  bool pure = false;
  std::vector<std::string> rules{};
  std::vector<std::string> tensor_types{};
  std::vector<std::string> rule_files{};
  std::string output_type{};
  std::string embedding_type{};
  std::array<std::string, kRoles> role_types{};
  bool leave_output = false;
  bool allow_requantize = false;
  bool pad_feed_forward = false;
  double target_bits = 0;
  double target_bytes = 0;

  int effort = 1;
  std::string imatrix{};
  std::vector<std::string> included{};
  std::vector<std::string> excluded{};
  bool hide_imatrix = false;
  TextOptions calibration{};
  int64_t context = 0;  // For these two, 0 is the default.
  int64_t chunks = 0;
  std::string sensitivities{};
  std::vector<std::string> donors{};

  SplitOptions split{};

  bool has_budget() const { return target_bits > 0 || target_bytes > 0; }
};

struct ConvertOptions {
  std::string input{};
  std::string output{};
  std::string type = "auto";
  RunOptions run{};
  bool dry_run = false;
  SplitOptions split{};
};

struct SpeedModelOptions {
  std::string output{};
  std::string type{};
  std::string architecture{};
  bool experts = false;
  std::vector<std::string> rules{};
  RunOptions run{};
};

void list_options(OptionList& list, QuantizeOptions& options);
// Those on types, fitting and splitting that do not name a size.
void list_shared_options(OptionList& list, QuantizeOptions& options);
void list_options(OptionList& list, ConvertOptions& options);
void list_options(OptionList& list, SpeedModelOptions& options);

// Its sums are zero after a dry run.
struct PlannedTensor : ErrorSums {
  std::string name;
  std::vector<int64_t> shape;
  int64_t weights;
  const Format* from;
  const Format* to;
  std::string reason;
  int64_t bytes_before;
  int64_t bytes;
};

struct QuantizeResult {
  std::vector<std::string> files;  // Those written, or that a dry run would have written.
  bool is_dry_run = false;
  bool is_split = false;
  int64_t file_bytes = 0;  // Of them all.
  double bits_per_weight = 0;
  std::vector<PlannedTensor> tensors;
  std::vector<std::string> engines;  // Those that run it.
  bool is_known = false;             // If tileq cannot run the source, they go by the types alone.
  std::string rules;                 // What a budget chose, as --custom-q takes it.
  std::string recipe;                // The words of quantize that chose the types.
  int64_t reused = 0;                // Tensors, from an earlier run...
  int64_t donated = 0;               // ...and from donors.
  double seconds = 0;
  std::optional<Estimate> estimate{};  // After a dry run, for all the files of its job.
};

// The RMS error, as a fraction of the RMS weight.
double relative_error(const ErrorSums& sums);

// ggml-model-TYPE.gguf, in the folder of the input, as llama-quantize names it. For a model on the
// hub, NAME-TYPE.gguf in the current folder.
std::string default_output(const std::string& input, const std::string& type);

// The output appears only when it is whole, and its bytes do not depend on the threads.
QuantizeResult quantize_model(const QuantizeOptions& options, Monitor& monitor);
// Unlike quantize_model, these leave nothing behind if they are stopped.
QuantizeResult convert_model(const ConvertOptions& options, Monitor& monitor);
QuantizeResult write_speed_model(const SpeedModelOptions& options, Monitor& monitor);

}  // namespace tileq
