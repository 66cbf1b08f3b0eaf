#include "pipeline/jobs/compare.h"

#include <fmt/format.h>

#include <set>

#include "base/output_file.h"
#include "pipeline/evaluate/score_file.h"
#include "pipeline/file_names.h"
#include "pipeline/jobs/quantize_report.h"
#include "pipeline/jobs/text_scoring.h"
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

uint64_t whole_hash(const ModelData& data, const RunOptions& run) {
  ModelHashes hashes(data, run.threads, !run.ignore_checksums);
  hashes.share(*run.ranks);
  return hashes.whole();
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
  list.add("--kl-divergence-base", &options.base_file,
           "Keep the base's hidden states in this file, so that it is never run again")
      .file();
  list.add("--resume", &options.resume, "Go on from where an interrupted run stopped");
  list_estimating(list, options.dry_run);
  list_resources(list, options.run);
  list_device(list, options.run);
  list_cache_types(list, options.run);  // The quants'. The base keeps f16.
  list_ignore_checksums(list, options.run.ignore_checksums);
}

Comparison::Comparison(const CompareOptions& options, Monitor& monitor)
    : options_(options), monitor_(monitor) {
  ModelData base = open_unchecked(options.base, options.run, monitor);
  input_.emplace(options.chunks.text, monitor);
  enter({options.base, "", std::move(base)});
  for (const std::string& quant : options.quants) add(quant);
  const bool has_base_file = options.run.ranks->holds_for_first(fs::exists(options.base_file));
  if (!options.base_file.empty()) base_settings_ = base_origin().settings;
  if (has_base_file) open_base_file();
  if (!options.run.ranks->is_first()) return;
  if (!options.score_file.empty()) ScoreFile(options.score_file).check_writable(inputs());
  if (!options.base_file.empty() && !has_base_file && !options.dry_run) {
    check_new_base(options.base_file,
                   states_file_bytes(chunks_, entrants_[0].runner->head().width(0)), inputs());
  }
}

void Comparison::add(const std::string& quant) {
  auto [maker, path] = read_made_file(quant);
  // A quant is measured as it is.
  RunOptions run = options_.run;
  run.overrides.clear();
  ModelData data = open_unchecked(path, run, monitor_);
  if (maker.empty()) maker = maker_of(data.metadata);
  enter({path, maker, std::move(data)});
}

void Comparison::enter(Entrant entrant) {
  const bool is_base = entrants_.empty();
  Entrant& own = entrants_.emplace_back(std::move(entrant));
  check_tokens(own);
  const Limits limits =
      is_base ? Limits{options_.chunks.tokens_at_once()} : options_.chunks.limits(options_.run);
  RunnerSetup setup{own.path, TextBatches::scored(chunks_, bos_, limits)};
  setup.role = is_base ? "base" : "quant";
  if (!is_base)
    setup.other_bytes = baseline_bytes(entrants_[0].runner->head(), chunks_, options_.chunks);
  own.runner = concerning(own.path, [&] {
    return std::make_unique<TextRunner>(own.data, std::move(setup), options_.run, monitor_);
  });
  if (!options_.dry_run) own.runner->refuse_damage();
}

// The base keeps its cache in f16.
StatesOrigin Comparison::base_origin() const {
  return origin_of(options_.base, entrants_[0].data,
                   {.precision = options_.run.precision, .overrides = options_.run.overrides});
}

void Comparison::open_base_file() {
  const std::string& path = options_.base_file;
  if (is_logits_file(path)) fail(path, " holds logits, which only perplexity can compare with");
  const StatesFile file(path);
  file.check_model(entrants_[0].data);
  const std::vector<int32_t>& tokens = file.chunks().tokens;
  if (file.chunks().context != chunks_.context || tokens.size() < chunks_.tokens.size() ||
      !std::equal(chunks_.tokens.begin(), chunks_.tokens.end(), tokens.begin())) {
    fail(path, " is of another text, of chunks of another size, or of fewer");
  }
  base_settings_ = file.origin().settings;
  if (const std::string own = base_origin().settings; own != base_settings_)
    monitor_.warn(concat(path, " was made with ", base_settings_, ", and not with ", own));
  kept_states_ = file.states();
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
  if (kept_states_) files.emplace_back(options_.base_file);
  return files;
}

std::vector<ComparedModel> Comparison::describe() const {
  std::vector<ComparedModel> models;
  std::set<std::string> names;
  for (const auto& [path, maker, data, runner] : entrants_) {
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
  return concat(TILEQ_VERSION, ' ', whole_hash(entrants_[0].data, run), ' ', hash_of(chunks_), ' ',
                chunks_.context, ' ', bos_.value_or(-1), ' ', run.backend, ' ', run.precision, ' ',
                run.cache_type_k, ' ', run.cache_type_v, ' ', options_.chunks.tokens_at_once(),
                base_settings_);
}

// The base's hidden states stay in the folder to the end.
Estimate Comparison::needs() const {
  Estimate all;
  for (const Entrant& each : entrants_) {
    if (&each == &entrants_.front() && kept_states_) continue;
    const Estimate own = each.runner->needs();
    all.memory_bytes = std::max(all.memory_bytes, own.memory_bytes);
    all.disk_bytes = std::max(all.disk_bytes, own.disk_bytes);
    all.is_layerwise |= own.is_layerwise;
    if (options_.dry_run) all.seconds += each.runner->seconds(&each == &entrants_.front() ? 0 : 2);
  }
  if (!kept_states_)
    all.disk_bytes += chunks_.count() * chunks_.scored() * entrants_[0].runner->head().width(0) * 4;
  return all;
}

const Baseline& Comparison::baseline(WorkFolder& folder) {
  if (baseline_) return *baseline_;
  const Entrant& base = entrants_[0];
  ChunkStates states = kept_states_;
  if (states) {
    monitor_.log("taking the base's hidden states from " + options_.base_file);
  } else {
    monitor_.log(concat("scoring ", chunks_.count(), " chunks of ", chunks_.context,
                        " tokens with ", options_.base));
    base.runner->run_layers(folder, 0, StageCalls::resuming(options_.resume));
    states = [&base](int64_t chunk) { return base.runner->states(chunk); };
  }
  if (!kept_states_ && !options_.base_file.empty()) {
    if (options_.run.ranks->is_first())
      write_states_file(options_.base_file, chunks_, states, base.data, base_origin());
    base.runner->drop_rows();
    // They are rounded there, and this run should give what later ones will.
    states = StatesFile(options_.base_file).states();
  }
  Monitor quiet;
  baseline_ = std::make_unique<HeadBaseline>(base.runner->head(),
                                             *open_backend(options_.run, base.data, quiet), chunks_,
                                             options_.chunks.tokens_at_once(), states);
  return *baseline_;
}

Scores Comparison::score(const Entrant& quant, WorkFolder& folder) {
  const Baseline& base = baseline(folder);
  monitor_.log("scoring " + quant.path);
  Scores scores = TextScoring{.chunks = chunks_,
                              .run = options_.run,
                              .folder = folder,
                              .monitor = monitor_,
                              .stage = Stage::kComparing,
                              .resume = options_.resume,
                              .base = &base,
                              .base_name = entrants_[0].runner->name() + base_settings_}
                      .score(*quant.runner, quant.data);
  quant.runner->drop_rows();
  monitor_.finish(Stage::kComparing);
  // So that a stop before the last loses no result.
  monitor_.log(fmt::format("{}: perplexity {:.4f}, KL divergence {:.6f}", quant.path,
                           perplexity_of(scores.loss), scores.divergence.value()));
  return scores;
}

void Comparison::score_all(CompareResult& result, WorkFolder& folder) {
  Ranks& ranks = *options_.run.ranks;
  ScoreFile kept(ranks.is_first() ? options_.score_file : "");
  const bool keeps = !options_.score_file.empty();
  const std::string setting = keeps ? setting_text() : "";
  for (size_t i = 1; i < entrants_.size(); ++i) {
    const std::string key =
        keeps ? concat(setting, ' ', whole_hash(entrants_[i].data, options_.run)) : "";
    ScoreFile::Entry entry = kept.find(key).value_or(ScoreFile::Entry());
    if (ranks.holds_for_first(entry.quant.scored_tokens > 0)) {
      // The key has taken their checksums on trust.
      for (const size_t each : {size_t{0}, i}) entrants_[each].runner->check_unread();
      monitor_.log(concat(entrants_[i].path, ": its scores are in ", options_.score_file));
    } else {
      const Scores scores = score(entrants_[i], folder);
      for (const size_t each : {size_t{0}, i}) refuse_changes(entrants_[each].data);
      Scores base;
      base.loss = scores.base_loss;
      entry = {summarize(scores), summarize(base)};
      kept.add(key, entry);
    }
    result.models[i].scores = entry.quant;
    if (i == 1) result.models[0].scores = entry.base;
  }
  for (const Entrant& each : entrants_) refuse_changes(each.data);
}

CompareResult Comparison::run() {
  CompareResult result{describe(), inputs(), last_part(options_.chunks.text.file), chunks_.count(),
                       chunks_.context};
  Estimate all = needs();
  if (options_.dry_run) {
    if (!options_.base_file.empty() && !kept_states_)
      all.disk_bytes += states_file_bytes(chunks_, entrants_[0].runner->head().width(0));
    result.estimate = all;
    return result;
  }
  if (!options_.base_file.empty()) result.inputs.emplace_back(options_.base_file);
  for (const std::string& path : options_.reports) {
    if (options_.run.ranks->is_first()) check_report(path, result.inputs);
  }
  std::string names;
  for (const Entrant& each : entrants_) names += each.runner->name();
  const auto folder = work_folder_named(name_for(names), options_.run, all, monitor_);
  work_in(*folder, options_.resume, monitor_, [&] { score_all(result, *folder); });
  return result;
}

CompareResult compare_models(const CompareOptions& options, Monitor& monitor) {
  check_options(options);
  if (options.quants.empty()) throw UsageError("QUANT is required");
  return Comparison(options, monitor).run();
}

}  // namespace tileq
