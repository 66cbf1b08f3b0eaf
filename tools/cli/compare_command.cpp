#include <set>

#include <nlohmann/json.hpp>

#include "base/output_file.h"
#include "pipeline/evaluate/perplexity.h"
#include "tools/cli/common.h"
#include "tools/cli/text_input.h"
#include "tools/report/plot.h"

namespace tileq::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

struct Entrant {
  std::string path;
  ModelData data;
  Scores scores{};

  int64_t bytes() const {
    if (fs::is_directory(path)) return data.bytes();
    int64_t total = 0;
    for (const fs::path& file : data.files) total += static_cast<int64_t>(fs::file_size(file));
    return total;
  }
  double bits() const {
    return 8.0 * static_cast<double>(data.bytes()) / static_cast<double>(data.weights());
  }
};

// The last part of each path, unless two would be the same.
std::vector<std::string> short_names(const std::vector<Entrant>& entrants) {
  std::vector<std::string> names;
  for (const Entrant& each : entrants) {
    const fs::path path = fs::absolute(each.path).lexically_normal();
    names.push_back((path.has_filename() ? path : path.parent_path()).filename().string());
  }
  const bool are_distinct = std::set(names.begin(), names.end()).size() == names.size();
  for (size_t i = 0; i < names.size() && !are_distinct; ++i) names[i] = entrants[i].path;
  return names;
}

Json record_of(const Entrant& entrant, const std::string& name) {
  const Scores& scores = entrant.scores;
  std::vector<double> divergences = scores.divergences;
  std::ranges::sort(divergences);
  const bool is_base = divergences.empty();
  const double perplexity = std::exp(scores.loss.value());
  return {{"model", name},
          {"bytes", entrant.bytes()},
          {"bits_per_weight", entrant.bits()},
          {"scored_tokens", scores.loss.count()},
          {"perplexity", perplexity},
          {"perplexity_error", perplexity * scores.loss.standard_error()},
          {"kld", scores.divergence.value()},
          {"kld_error", scores.divergence.standard_error()},
          {"kld_p99", is_base ? 0 : quantile(divergences, 0.99)},
          {"same_top", is_base ? 1 : scores.same_top.value()}};
}

Table table_of(const Json& records) {
  Table table({"Model", "Size:", "Bits/weight:", "Perplexity:", "KL divergence:",
               "99th percentile:", "Same top token:"});
  for (const Json& record : records) {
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

std::string plot_of(const Json& records) {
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

void compare(const CompareArguments& arguments) {
  if (!arguments.json_file.empty() && arguments.json_file == arguments.svg_file)
    throw UsageError("--json and --svg name the same file");
  std::vector<Entrant> entrants;
  entrants.push_back({arguments.model, open_to_run(arguments.model, arguments)});
  for (const std::string& path : arguments.quants)
    entrants.push_back({path, open_to_run(path, arguments)});

  // Whatever can be refused is refused before the long part.
  TextInput text(arguments);
  std::vector<fs::path> inputs = {arguments.file};
  Chunks chunks;
  std::optional<int32_t> bos;
  int64_t vocabulary = 0;
  for (const Entrant& each : entrants) {
    concerning(each.path, [&] {
      const Tokenizer tokenizer(each.data.metadata);
      const Chunks own = cut_chunks(text.tokens(tokenizer, arguments.context, arguments.chunks),
                                    arguments.context, arguments.chunks);
      const int64_t own_vocabulary = build_model_graph(each.data).nodes().back().width;
      if (vocabulary == 0)
        std::tie(chunks, bos, vocabulary) = std::tuple(own, tokenizer.added_bos(), own_vocabulary);
      if (own.tokens != chunks.tokens || own_vocabulary != vocabulary)
        fail("its tokens are not those of ", arguments.model);
    });
    inputs.insert(inputs.end(), each.data.files.begin(), each.data.files.end());
  }
  for (const std::string& path : {arguments.json_file, arguments.svg_file}) {
    if (path.empty()) continue;
    check_writable(path, inputs);
    // If --json is taken for a flag, a model's name follows it.
    if (fs::is_regular_file(path) && MappedFile(path).text().starts_with("GGUF"))
      fail(path, " is a GGUF file, so it was left alone");
  }

  const int64_t batch = std::min(arguments.batch, arguments.micro_batch);
  log("scoring {} chunks of {} tokens with {}", chunks.count(), chunks.context, arguments.model);
  const HeldBaseline base(entrants[0].data, *open_backend(arguments, entrants[0].data), chunks, bos,
                          batch);
  for (Entrant& each : std::span(entrants).subspan(1)) {
    log("scoring {}", each.path);
    Context model = load_model(each.data, arguments, {batch, chunks.scored(), chunks.context});
    const Scorer scorer{model, bos, arguments.threads, nullptr, &base};
    ProgressBar bar(chunks.count());
    for (int64_t i = 0; i < chunks.count(); ++i) {
      scorer.add_chunk(chunks, i, each.scores);
      bar.show(i + 1);
    }
    // So that a stop before the table loses no result.
    log("{}: perplexity {:.4f}, KL divergence {:.6f}", each.path,
        std::exp(each.scores.loss.value()), each.scores.divergence.value());
  }
  entrants[0].scores.loss = entrants[1].scores.base_loss;

  Json records = Json::array();
  const std::vector<std::string> names = short_names(entrants);
  for (size_t i = 0; i < names.size(); ++i) records.push_back(record_of(entrants[i], names[i]));
  print_results(arguments.output, table_of(records), records);
  if (!arguments.json_file.empty()) write_whole_file(arguments.json_file, to_json(records), inputs);
  if (!arguments.svg_file.empty()) write_whole_file(arguments.svg_file, plot_of(records), inputs);
}

}  // namespace tileq::cli
