#include "pipeline/jobs/compare.h"

#include <fmt/format.h>

#include <set>

#include "base/output_file.h"
#include "pipeline/evaluate/score_file.h"
#include "pipeline/file_names.h"
#include "pipeline/jobs/quantize_report.h"
#include "pipeline/model_hashes.h"
#include "pipeline/quantize/provenance.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

int64_t bytes_on_disk(const ModelData& data) {
  if (!folder_of(data).empty()) return data.bytes();
  int64_t total = 0;
  for (const fs::path& file : data.files) total += static_cast<int64_t>(fs::file_size(file));
  return total;
}

void check_report(const std::string& path, std::span<const fs::path> inputs) {
  check_writable(path, inputs);
  // If --json is taken for a flag, a model's name follows it.
  if (fs::is_regular_file(path) && MappedFile(path).text().starts_with("GGUF"))
    fail(path, " is a GGUF file, so it was left alone");
}

}  // namespace

void list_options(OptionList& list, CompareOptions& options) {
  list.add("BASE", &options.base, "The unquantized model").required();
  list.add("QUANT", &options.quants, "The models to measure; MAKER=FILE says who made one")
      .required();
  list_chunks(list, options.chunks).required();
  list_threads(list, options.run);
  list.add("--scores", &options.score_file, "Keep scores in this file, and measure no model twice")
      .file();
  list_device(list, options.run);
  list_cache_types(list, options.run);  // The quants'. The base keeps f16.
  list_ignore_checksums(list, options.run.ignore_checksums);
}

Comparison::Comparison(const CompareOptions& options, Monitor& monitor)
    : options_(options), monitor_(monitor) {
  entrants_.push_back({options.base, "", open_to_run(options.base, options.run, monitor)});
  input_.emplace(options.chunks.text, monitor);
  check_tokens(entrants_[0]);
  for (const std::string& quant : options.quants) add(quant);
  if (!options.score_file.empty()) ScoreFile(options.score_file).check_writable(inputs());
}

void Comparison::add(const std::string& quant) {
  auto [maker, path] = read_made_file(quant);
  // A quant is measured as it is.
  RunOptions run = options_.run;
  run.overrides.clear();
  ModelData data = open_to_run(path, run, monitor_);
  if (maker.empty()) maker = maker_of(data.metadata);
  check_tokens(entrants_.emplace_back(Entrant{path, maker, std::move(data)}));
}

// Refuses a model that cannot run, or that cuts the text otherwise than the base does.
void Comparison::check_tokens(const Entrant& entrant) {
  const ChunkOptions& options = options_.chunks;
  concerning(entrant.path, [&] {
    const Tokenizer tokenizer(entrant.data.metadata);
    const Chunks chunks =
        cut_chunks(input_->tokens(entrant.data, tokenizer, options.context, options.count),
                   options.context, options.count);
    const int64_t vocabulary = build_model_graph(entrant.data).nodes().back().width;
    if (vocabulary_ == 0) {
      chunks_ = chunks;
      bos_ = tokenizer.added_bos();
      vocabulary_ = vocabulary;
    }
    if (chunks.tokens != chunks_.tokens || vocabulary != vocabulary_)
      fail("its tokens are not those of ", entrants_[0].path);
  });
}

std::vector<fs::path> Comparison::inputs() const {
  std::vector<fs::path> files = {options_.chunks.text.file};
  for (const Entrant& each : entrants_)
    files.insert(files.end(), each.data.files.begin(), each.data.files.end());
  return files;
}

std::vector<ComparedModel> Comparison::describe() const {
  std::vector<ComparedModel> models;
  std::set<std::string> names;
  for (const auto& [path, maker, data] : entrants_) {
    models.push_back(
        {last_part(path), bytes_on_disk(data), bits_per_weight(data.bytes(), data.weights()), maker,
         folder_of(data).empty() ? engines_for(data, true) : std::vector<std::string>{"tileq"}});
    names.insert(models.back().name);
  }
  for (size_t i = 0; i < models.size() && names.size() < models.size(); ++i)
    models[i].name = entrants_[i].path;
  return models;
}

std::string Comparison::setting_text() const {
  const RunOptions& run = options_.run;
  return concat(TILEQ_VERSION, ' ', ModelHashes(entrants_[0].data, run.threads).whole(), ' ',
                hash_of(chunks_), ' ', chunks_.context, ' ', bos_.value_or(-1), ' ', run.backend,
                ' ', run.precision, ' ', run.cache_type_k, ' ', run.cache_type_v, ' ',
                options_.chunks.tokens_at_once());
}

const Baseline& Comparison::baseline() {
  if (baseline_) return *baseline_;
  monitor_.log(concat("scoring ", chunks_.count(), " chunks of ", chunks_.context, " tokens with ",
                      options_.base));
  const auto backend = open_backend(options_.run, entrants_[0].data, monitor_);
  const auto report = [&](int64_t done) {
    monitor_.advance({Stage::kComparing, done, chunks_.count()});
  };
  report(0);
  baseline_.emplace(entrants_[0].data, *backend, chunks_, bos_, options_.chunks.tokens_at_once(),
                    report);
  monitor_.finish(Stage::kComparing);
  return *baseline_;
}

Scores Comparison::score(const Entrant& quant) {
  const Baseline& base = baseline();
  monitor_.log("scoring " + quant.path);
  Context model =
      load_model(quant.data, options_.run,
                 {options_.chunks.tokens_at_once(), chunks_.scored(), chunks_.context}, monitor_);
  const Scorer scorer{model, bos_, options_.run.threads, nullptr, &base};
  Scores scores;
  monitor_.advance({Stage::kComparing, 0, chunks_.count()});
  for (int64_t i = 0; i < chunks_.count(); ++i) {
    scorer.add_chunk(chunks_, i, scores);
    monitor_.advance({Stage::kComparing, i + 1, chunks_.count(), scores.loss});
  }
  monitor_.finish(Stage::kComparing);
  // So that a stop before the last loses no result.
  monitor_.log(fmt::format("{}: perplexity {:.4f}, KL divergence {:.6f}", quant.path,
                           perplexity_of(scores.loss), scores.divergence.value()));
  return scores;
}

CompareResult Comparison::run() {
  CompareResult result{describe(), inputs(), last_part(options_.chunks.text.file), chunks_.count(),
                       chunks_.context};
  for (const std::string& path : options_.reports) check_report(path, result.inputs);
  ScoreFile kept(options_.score_file);
  const std::string setting = kept.is_used() ? setting_text() : "";
  for (size_t i = 1; i < entrants_.size(); ++i) {
    const ModelData& quant = entrants_[i].data;
    const std::string key =
        kept.is_used() ? concat(setting, ' ', ModelHashes(quant, options_.run.threads).whole())
                       : "";
    std::optional<ScoreFile::Entry> entry = kept.find(key);
    if (entry) {
      monitor_.log(concat(entrants_[i].path, ": its scores are in ", options_.score_file));
    } else {
      const Scores scores = score(entrants_[i]);
      for (const size_t each : {size_t{0}, i}) refuse_changes(entrants_[each].data);
      Scores base;
      base.loss = scores.base_loss;
      entry = {summarize(scores), summarize(base)};
      kept.add(key, *entry);
    }
    result.models[i].scores = entry->quant;
    if (i == 1) result.models[0].scores = entry->base;
  }
  for (const Entrant& each : entrants_) refuse_changes(each.data);
  return result;
}

CompareResult compare_models(const CompareOptions& options, Monitor& monitor) {
  check_options(options);
  if (options.quants.empty()) throw UsageError("QUANT is required");
  return Comparison(options, monitor).run();
}

}  // namespace tileq
