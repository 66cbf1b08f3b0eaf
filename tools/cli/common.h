#pragma once

#include <fmt/format.h>

#include <memory>
#include <string_view>

#include "backends/cpu/backend.h"
#include "backends/cuda/device.h"
#include "models/checkpoint/checkpoint.h"
#include "models/context.h"
#include "models/model_graph.h"
#include "pipeline/calibrate/coverage.h"
#include "pipeline/evaluate/statistics.h"
#include "pipeline/quantize/overrides.h"
#include "tools/cli/commands.h"
#include "tools/report/table.h"

namespace tileq::cli {

// One line on stderr, made safe for a terminal.
void log_line(std::string_view line);

template <class... Parts>
void log(fmt::format_string<Parts...> format, Parts&&... parts) {
  log_line(fmt::format(format, std::forward<Parts>(parts)...));
}

// To stdout, at once. Refuses if it cannot be written, or if an input has changed since it was
// opened, which puts any result in doubt.
void print(std::string_view text);

// As `output` names: md for the table, or csv, json or jsonl for the records.
void print_results(const std::string& output, const Table& table,
                   const nlohmann::ordered_json& records);

// Such as "a and 2 more". There must be one.
std::string first_and_more(const std::vector<std::string>& names);

// The last line of llama-perplexity.
std::string final_estimate(const Mean& loss);

// Calls `parse`, and counts a refusal as bad usage.
template <class Parse>
decltype(auto) as_usage(const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

cpu::Options cpu_options(const BackendArguments& arguments);
// Null for the CPU.
std::shared_ptr<cuda::Device> open_device(const BackendArguments& arguments);
ModelData open_and_warn(const std::string& path, Need need);
// Refuses a tensor that does not match its checksum, or has holes, unless the arguments say not to.
void refuse_damage(const ModelData& data, const std::string& path,
                   const BackendArguments& arguments);
std::vector<Override> parse_overrides(const BackendArguments& arguments);
// With its tokenizer, that check and those keys.
ModelData open_to_run(const std::string& path, const BackendArguments& arguments);
// These log what was chosen.
std::unique_ptr<Backend> open_backend(const BackendArguments& arguments, const ModelData& data);
Context load_model(const ModelData& data, const BackendArguments& arguments, const Limits& limits,
                   const Watcher& watcher = {});
void log_activity(const Context& model);
void log_experts(const Coverage& coverage);

// A bar on a terminal, and a line for every tenth in a log.
class ProgressBar {
 public:
  explicit ProgressBar(int64_t total);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void show(int64_t done);

 private:
  int64_t total_;
  bool terminal_;
  int shown_percent_ = 0;
  Stopwatch watch_;
};

}  // namespace tileq::cli
