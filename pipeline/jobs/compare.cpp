#include <fmt/format.h>

#include <set>

#include "base/output_file.h"
#include "pipeline/jobs/scoring.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

struct Entrant {
  std::string path;
  ModelData data;

  int64_t bytes() const {
    if (!folder_of(data).empty()) return data.bytes();
    int64_t total = 0;
    for (const fs::path& file : data.files) total += static_cast<int64_t>(fs::file_size(file));
    return total;
  }
};

std::vector<ComparedModel> describe(const std::vector<Entrant>& entrants) {
  std::vector<ComparedModel> models;
  std::set<std::string> names;
  for (const Entrant& each : entrants) {
    const fs::path path = fs::absolute(each.path).lexically_normal();
    models.push_back({(path.has_filename() ? path : path.parent_path()).filename().string(),
                      each.bytes(), bits_per_weight(each.data.bytes(), each.data.weights())});
    names.insert(models.back().name);
  }
  for (size_t i = 0; i < models.size() && names.size() < models.size(); ++i)
    models[i].name = entrants[i].path;
  return models;
}

struct CommonText {
  Chunks chunks;
  std::optional<int32_t> bos;
  int64_t vocabulary = 0;
};

// Refuses a model that cannot run, or that cuts the text otherwise than the first does.
CommonText load_text(const ChunkOptions& options, const std::vector<Entrant>& entrants,
                     Monitor& monitor) {
  TextInput input(options.text, monitor);
  CommonText text;
  for (const Entrant& each : entrants) {
    concerning(each.path, [&] {
      const Tokenizer tokenizer(each.data.metadata);
      const CommonText own{
          cut_chunks(input.tokens(each.data, tokenizer, options.context, options.count),
                     options.context, options.count),
          tokenizer.added_bos(), build_model_graph(each.data).nodes().back().width};
      if (text.vocabulary == 0) text = own;
      if (own.chunks.tokens != text.chunks.tokens || own.vocabulary != text.vocabulary)
        fail("its tokens are not those of ", entrants[0].path);
    });
  }
  return text;
}

void check_report(const std::string& path, std::span<const fs::path> inputs) {
  check_writable(path, inputs);
  // If --json is taken for a flag, a model's name follows it.
  if (fs::is_regular_file(path) && MappedFile(path).text().starts_with("GGUF"))
    fail(path, " is a GGUF file, so it was left alone");
}

Scores score(const Entrant& quant, const CommonText& text, const Baseline& base,
             const CompareOptions& options, Monitor& monitor) {
  const Chunks& chunks = text.chunks;
  monitor.log("scoring " + quant.path);
  Context model =
      load_model(quant.data, options.run,
                 {options.chunks.tokens_at_once(), chunks.scored(), chunks.context}, monitor);
  const Scorer scorer{model, text.bos, options.run.threads, nullptr, &base};
  Scores scores;
  monitor.advance({Stage::kComparing, 0, chunks.count()});
  for (int64_t i = 0; i < chunks.count(); ++i) {
    scorer.add_chunk(chunks, i, scores);
    monitor.advance({Stage::kComparing, i + 1, chunks.count(), scores.loss});
  }
  monitor.finish(Stage::kComparing);
  // So that a stop before the last loses no result.
  monitor.log(fmt::format("{}: perplexity {:.4f}, KL divergence {:.6f}", quant.path,
                          perplexity_of(scores.loss), scores.divergence.value()));
  return scores;
}

}  // namespace

void list_options(OptionList& list, CompareOptions& options) {
  list.add("BASE", &options.base, "The unquantized model").required();
  list.add("QUANT", &options.quants, "The models to measure").required();
  list_chunks(list, options.chunks).required();
  list_threads(list, options.run);
  list_device(list, options.run);
  list_cache_types(list, options.run);  // The quants'. The base keeps f16.
  list_ignore_checksums(list, options.run.ignore_checksums);
}

CompareResult compare_models(const CompareOptions& options, Monitor& monitor) {
  check_options(options);
  if (options.quants.empty()) throw UsageError("QUANT is required");
  std::vector<Entrant> entrants;
  entrants.push_back({options.base, open_to_run(options.base, options.run, monitor)});
  for (const std::string& path : options.quants)
    entrants.push_back({path, open_to_run(path, options.run, monitor)});

  // Whatever can be refused is refused before the long part.
  const CommonText text = load_text(options.chunks, entrants, monitor);
  CompareResult result{describe(entrants), {options.chunks.text.file}};
  for (const Entrant& each : entrants)
    result.inputs.insert(result.inputs.end(), each.data.files.begin(), each.data.files.end());
  for (const std::string& path : options.reports) check_report(path, result.inputs);

  monitor.log(concat("scoring ", text.chunks.count(), " chunks of ", text.chunks.context,
                     " tokens with ", options.base));
  const auto backend = open_backend(options.run, entrants[0].data, monitor);
  const auto report = [&](int64_t done) {
    monitor.advance({Stage::kComparing, done, text.chunks.count()});
  };
  report(0);
  const HeldBaseline base(entrants[0].data, *backend, text.chunks, text.bos,
                          options.chunks.tokens_at_once(), report);
  monitor.finish(Stage::kComparing);
  for (size_t i = 1; i < entrants.size(); ++i)
    result.models[i].scores = score(entrants[i], text, base, options, monitor);
  result.models[0].scores.loss = result.models[1].scores.base_loss;
  for (const Entrant& each : entrants) refuse_changes(each.data);
  return result;
}

}  // namespace tileq
