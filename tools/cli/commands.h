// The commands, each with its arguments. They print results to stdout and throw to refuse.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/parallel.h"
#include "models/mix.h"
#include "models/sampler.h"

namespace tileq::cli {

struct BackendArguments {
  std::string backend = "cpu";
  std::string precision = "fast";
  int threads = default_threads();
  int gpu_layers = -1;  // All.
  bool no_repack = false;
  bool ignore_checksums = false;
  std::vector<std::string> overrides{};
};

struct TextFileArguments {
  std::string file;
  bool strip_cr = false;
  std::optional<bool>
      escapes;  // Unless the user says, a prompt's are expanded and a file's are not.
};

// A text that is cut into chunks.
struct ChunkArguments : TextFileArguments {
  int64_t context = 512;
  int64_t chunks = -1;
};

// Its text is the one to calibrate on, where a context or a number of chunks of 0 means the
// default.
struct QuantizeArguments : ChunkArguments, BackendArguments {
  std::string input;
  std::string output;
  std::string type = "COPY";
  std::string engine;  // Empty to go by the types.
  std::string output_type;
  std::string embedding_type;
  std::array<std::string, kRoles> role_types;
  std::vector<std::string> rules;
  std::vector<std::string> tensor_types;
  std::vector<std::string> rule_files;
  bool pure = false;
  bool allow_requantize = false;
  bool leave_output = false;
  std::string imatrix;
  std::vector<std::string> included;
  std::vector<std::string> excluded;
  bool hide_imatrix = false;
  double target_bits = 0;
  double target_bytes = 0;
  int effort = 1;
  bool keep_split = false;
  double shard_bytes = 0;
  int64_t shard_tensors = 0;
  bool dry_run = false;
  bool resumable = false;
  bool resume = false;
  bool experts = false;  // For the speed model.
};
void quantize(const QuantizeArguments& arguments);
void convert(const QuantizeArguments& arguments);
void write_speed_model(const QuantizeArguments& arguments);

struct ScoringArguments : ChunkArguments, BackendArguments {
  std::string model;
  int64_t batch = 2048;
  int64_t micro_batch = 512;
};

struct PerplexityArguments : ScoringArguments {
  std::string base_file;
  bool divergence = false;
};
void perplexity(const PerplexityArguments& arguments);

struct CompareArguments : ScoringArguments {
  std::vector<std::string> quants;
  std::string output = "md";
  std::string json_file;
  std::string svg_file;
};
void compare(const CompareArguments& arguments);

struct ImatrixArguments : ScoringArguments {
  std::string output = "imatrix.dat";
  std::string form;  // Empty to go by the name.
  std::vector<std::string> earlier;
  int64_t first_chunk = 0;
  int64_t save_every = 10;
  int64_t copy_every = 0;
  bool resume = false;
  bool process_output = false;
  bool parse_special = false;
  bool no_perplexity = false;
};
void imatrix(const ImatrixArguments& arguments);

struct BenchArguments : BackendArguments {
  std::vector<std::string> models;
  std::vector<int64_t> prompts = {512};
  std::vector<int64_t> generations = {128};
  std::vector<int64_t> both;   // Prompt and generated tokens, in turn.
  std::vector<int64_t> after;  // Likewise, where the prompt is not timed.
  std::vector<int64_t> depths = {0};
  std::vector<int64_t> micro_batches = {512};
  std::vector<int> thread_counts = {default_threads()};
  std::vector<int64_t> batches = {2048};
  std::vector<int> gpu_layer_counts = {-1};
  int repetitions = 5;
  std::string output = "md";
};
void bench(const BenchArguments& arguments);

struct BenchMatmulArguments : BackendArguments {
  std::vector<std::string> types = {"IQ4_K", "IQ5_K", "IQ6_K", "IQ4_KS", "Q4_0", "Q3_K"};
  std::vector<std::string> shapes = {"4096x4096"};
  std::vector<int64_t> tokens = {1, 4, 16, 64, 512};
  std::string method = "auto";
  bool act_order = false;
  int64_t outliers = 0;
  float outlier_size = 1000;
  int64_t mebibytes = 256;
  int repetitions = 5;
  std::string output = "md";
};
void bench_matmul(const BenchMatmulArguments& arguments);

struct TextArguments : TextFileArguments {
  std::string model;
  std::string prompt;
};

struct GenerateArguments : TextArguments, BackendArguments {
  int64_t count = 64;
  int64_t context = 0;
  int64_t micro_batch = 512;
  bool shows_prompt = true;
  SamplerOptions sampler;
};
void generate(const GenerateArguments& arguments);

struct TokenizeArguments : TextArguments {
  bool as_list = false;
  bool shows_count = false;
  bool no_bos = false;
  bool no_parse_special = false;
};
void tokenize(const TokenizeArguments& arguments);

struct FileArguments {
  std::string model;
  std::string tensor;
  std::string output;
  bool json = false;
  bool ignore_checksums = false;
};
void inspect(const FileArguments& arguments);
void verify(const FileArguments& arguments);
void dump(const FileArguments& arguments);

}  // namespace tileq::cli
