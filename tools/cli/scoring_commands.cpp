// The commands that run a model over a text.
#include "base/output_file.h"
#include "pipeline/records.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"
#include "tools/report/comparison.h"
#include "tools/report/divergence_report.h"

namespace tileq::cli {
namespace {

// The last line of llama-perplexity.
std::string final_estimate(const Mean& loss) {
  return fmt::format("Final estimate: PPL = {:.4f} +/- {:.5f}\n", perplexity_of(loss),
                     perplexity_error(loss));
}

// Prints the perplexity so far after each chunk, on one line.
class PerplexityConsole : public Console {
 public:
  void advance(const Progress& progress) override {
    Console::advance(progress);
    loss_ = progress.loss;
    if (loss_.count() > 0) print(fmt::format("[{}]{:.4f},", progress.done, perplexity_of(loss_)));
  }
  void finish(Stage stage) override {
    Console::finish(stage);
    if (loss_.count() > 0) print("\n" + (stage == Stage::kCollecting ? final_estimate(loss_) : ""));
  }

 private:
  Mean loss_;
};

}  // namespace

void perplexity(const PerplexityOptions& options) {
  PerplexityConsole console;
  const PerplexityResult result = measure_perplexity(options, console);
  if (result.estimate) return print(estimate_line(*result.estimate));
  if (options.divergence) print(divergence_report(result.scores));
  print(final_estimate(result.scores.loss));
}

void imatrix(const ImatrixOptions& options) {
  PerplexityConsole console;
  const ImatrixResult result = make_imatrix(options, console);
  if (result.estimate) print(estimate_line(*result.estimate));
}

void compare(const CompareArguments& arguments) {
  const std::string& json_file = arguments.json_file;
  const std::string& svg_file = arguments.svg_file;
  if (!json_file.empty() && json_file == svg_file)
    throw UsageError("--json and --svg name the same file");
  CompareArguments options = arguments;
  options.reports = {json_file, svg_file};
  std::erase(options.reports, "");
  Console console;
  const CompareResult result = compare_models(options, console);
  if (result.estimate) return print(estimate_line(*result.estimate));
  if (!options.run.ranks->is_first()) return;
  const Record records = record_of(result)["models"];
  print_results(arguments.output, comparison_table(result), records);
  if (!json_file.empty()) write_whole_file(json_file, to_json(records), result.inputs);
  if (!svg_file.empty()) write_whole_file(svg_file, comparison_plot(result), result.inputs);
}

}  // namespace tileq::cli
