// The commands that run a model over a text.
#include "base/output_file.h"
#include "pipeline/records.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"
#include "tools/report/divergence_report.h"
#include "tools/report/plot.h"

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

Table table_of(const Record& records) {
  Table table({"Model", "Size:", "Bits/weight:", "Perplexity:", "KL divergence:",
               "99th percentile:", "Same top token:"});
  for (const Record& record : records) {
    const auto number = [&](const char* key) { return record[key].get<double>(); };
    table.add({record["model"], size_text(record["bytes"]),
               fmt::format("{:.3f}", number("bits_per_weight")),
               fmt::format("{:.4f} ± {:.4f}", number("perplexity"), number("perplexity_error")),
               fmt::format("{:.6f} ± {:.6f}", number("kld"), number("kld_error")),
               fmt::format("{:.4f}", number("kld_p99")),
               fmt::format("{:.2f}%", 100 * number("same_top"))});
  }
  return table;
}

std::string plot_of(const Record& records) {
  const bool is_large = records[1]["bytes"] >= 1 << 30;
  std::vector<PlotPoint> points;
  for (size_t i = 1; i < records.size(); ++i) {
    points.push_back({records[i]["model"],
                      records[i]["bytes"].get<double>() / (is_large ? 1 << 30 : 1 << 20),
                      records[i]["kld"]});
  }
  return scatter_plot(points, is_large ? "Size, GiB" : "Size, MiB",
                      "KL divergence from " + records[0]["model"].get<std::string>());
}

}  // namespace

void perplexity(const PerplexityOptions& options) {
  PerplexityConsole console;
  const PerplexityResult result = measure_perplexity(options, console);
  if (options.divergence) print(divergence_report(result.scores));
  print(final_estimate(result.scores.loss));
}

void imatrix(const ImatrixOptions& options) {
  PerplexityConsole console;
  make_imatrix(options, console);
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
  const Record records = record_of(result)["models"];
  print_results(arguments.output, table_of(records), records);
  if (!json_file.empty()) write_whole_file(json_file, to_json(records), result.inputs);
  if (!svg_file.empty()) write_whole_file(svg_file, plot_of(records), result.inputs);
}

}  // namespace tileq::cli
