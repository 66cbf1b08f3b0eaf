#include <fmt/format.h>

#include <algorithm>

#include "pipeline/jobs/scoring.h"
#include "pipeline/jobs/text_scoring.h"
#include "pipeline/model_hashes.h"
#include "pipeline/quantize/overrides.h"

namespace tileq {
namespace {

// A base file of either form.
class KeptBase {
 public:
  KeptBase(const PerplexityOptions& options, Monitor& monitor) : options_(options) {
    const std::string& path = options.base_file;
    if (!MappedFile(path).text().starts_with("GGUF")) {
      auto reader = std::make_unique<LogitsReader>(path);
      chunks_ = reader->chunks();
      baseline_ = std::move(reader);
      return;
    }
    const StatesFile file(path);
    chunks_ = file.chunks();
    states_ = file.states();
    const std::string model =
        options.base_model.empty() ? file.origin().model_path : options.base_model;
    if (model.starts_with('/') && !std::filesystem::exists(model))
      fail(path, " needs the output matrix of ", model, "; if that has moved, give --base-model");
    model_ = open_and_warn(model, Need::kWeights, monitor);
    file.check_model(model_);
    for (const Override& each : parse_overrides(file.origin().overrides))
      each.apply(model_.metadata);
    head_ = build_model_graph(model_, chunks_.context).split_before_head().second;
  }

  const Chunks& chunks() const { return chunks_; }
  int softmaxes() const { return states_ ? 2 : 1; }
  int64_t bytes() const { return states_ ? baseline_bytes(head_, chunks_, options_.chunks) : 0; }

  const Baseline& load() {
    Monitor quiet;
    if (states_) {
      baseline_ = std::make_unique<HeadBaseline>(
          head_, *open_backend(on_one_device(options_.run), model_, quiet), chunks_,
          options_.chunks.tokens_at_once(), states_);
    }
    return *baseline_;
  }

 private:
  const PerplexityOptions& options_;
  Chunks chunks_;
  ChunkStates states_;
  ModelData model_;
  Graph head_;
  std::unique_ptr<Baseline> baseline_;
};

class PerplexityJob {
 public:
  PerplexityJob(const PerplexityOptions& options, Monitor& monitor)
      : options_(options),
        monitor_(monitor),
        data_(open_unchecked(options.model, options.run, monitor)),
        base_(options.divergence ? std::make_unique<KeptBase>(options, monitor) : nullptr),
        runner_(data_, load_text(), options.run, monitor) {
    if (!base_) data_.files.emplace_back(options.chunks.text.file);
  }

  PerplexityResult run() {
    Estimate needs = runner_.needs();
    const int64_t width = runner_.head().width(0);
    if (writes("states")) needs.disk_bytes += 2 * states_file_bytes(chunks_, width);
    const int64_t file_bytes = writes("states")   ? states_file_bytes(chunks_, width)
                               : writes("logits") ? logits_file_bytes(chunks_, runner_.vocabulary())
                                                  : 0;
    PerplexityResult result{{}, chunks_.count(), chunks_.context};
    if (options_.dry_run) {
      needs.disk_bytes += file_bytes;
      needs.seconds = runner_.seconds(base_ ? base_->softmaxes() : 1);
      result.estimate = needs;
      return result;
    }
    runner_.refuse_damage();
    if (file_bytes > 0 && options_.run.ranks->is_first())
      check_new_base(options_.base_file, file_bytes, data_.files);
    const std::string base_name =
        options_.run.ranks->from_first(base_ ? stamp_text(options_.base_file) : "");
    const auto folder =
        work_folder_named(name_for(runner_.name() + base_name), options_.run, needs, monitor_);
    work_in(*folder, options_.resume, monitor_, [&] { result.scores = score(*folder, base_name); });
    return result;
  }

 private:
  bool writes(std::string_view form) const {
    return !base_ && !options_.base_file.empty() && options_.base_format == form;
  }

  // A base file holds its own.
  RunnerSetup load_text() {
    const ChunkOptions& wanted = options_.chunks;
    const Tokenizer tokenizer(data_.metadata);
    if (base_) {
      chunks_ = base_->chunks();
      if (wanted.count > 0)
        chunks_.tokens.resize(std::min(wanted.count, chunks_.count()) * chunks_.context);
    } else {
      chunks_ = cut_chunks(
          TextInput(wanted.text, monitor_).tokens(data_, tokenizer, wanted.context, wanted.count),
          wanted.context, wanted.count);
    }
    return {options_.model,
            TextBatches::scored(chunks_, tokenizer.added_bos(), wanted.limits(options_.run)),
            base_ ? base_->bytes() : 0};
  }

  Scores score(WorkFolder& folder, const std::string& base_name) {
    const bool is_first = options_.run.ranks->is_first();
    monitor_.log(concat("scoring ", chunks_.count(), " chunks of ", chunks_.context, " tokens",
                        base_ ? ", from the base file" : ""));
    std::unique_ptr<LogitsWriter> writer;
    if (writes("logits") && is_first) {
      monitor_.log("saving the logits to " + options_.base_file);
      writer = std::make_unique<LogitsWriter>(options_.base_file, chunks_, runner_.vocabulary(),
                                              data_.files);
    }
    const Stopwatch watch;
    if (writes("states")) runner_.run_layers(folder, 0, StageCalls::resuming(options_.resume));
    Scores scores = TextScoring{.chunks = chunks_,
                                .run = options_.run,
                                .folder = folder,
                                .monitor = monitor_,
                                .resume = options_.resume,
                                .base = base_ ? &base_->load() : nullptr,
                                .base_name = base_name,
                                .saves_logits = writes("logits"),
                                .writer = writer.get()}
                        .score(runner_, data_);
    if (writer) writer->commit();
    if (writes("states") && is_first) {
      const auto states = [&](int64_t chunk) { return runner_.states(chunk); };
      write_states_file(options_.base_file, chunks_, states, data_,
                        origin_of(options_.model, data_, options_.run));
    }
    monitor_.finish(Stage::kScoring);
    monitor_.log(fmt::format("{:.1f} s, {:.0f} tokens/s", watch.seconds(),
                             static_cast<double>(chunks_.tokens.size()) / watch.seconds()));
    if (scores.clipped > 0) {
      monitor_.warn(
          concat(scores.clipped,
                 " true tokens lie below what the base file holds, so PPL(base) is too low"));
    }
    return scores;
  }

  const PerplexityOptions& options_;
  Monitor& monitor_;
  ModelData data_;
  std::unique_ptr<KeptBase> base_;
  Chunks chunks_;
  TextRunner runner_;
};

}  // namespace

void check_new_base(const std::string& path, int64_t bytes,
                    std::span<const std::filesystem::path> inputs) {
  OutputFile(path, bytes, inputs).discard();
  if (std::filesystem::exists(path) && std::filesystem::file_size(path) > 0 &&
      !is_logits_file(path) && !is_states_file(path)) {
    fail(path, " exists and is not a KL divergence base file, so it was left alone");
  }
}

StatesOrigin origin_of(const std::string& path, const ModelData& model, const RunOptions& run) {
  return {path, run.overrides,
          concat(run.precision, " precision, a cache of ", run.cache_type_k, " and ",
                 run.cache_type_v, ", and keys of hash ", hash_text(settings_hash(model)))};
}

int64_t baseline_bytes(const Graph& head, const Chunks& chunks, const ChunkOptions& options) {
  const int64_t most = std::min(options.tokens_at_once(), chunks.scored());
  return program_bytes(head, {most, most, most}) + 2 * chunks.scored() * head.width(0) * 4;
}

Option& list_chunks(OptionList& list, ChunkOptions& chunks) {
  Option& file =
      list.add("-f,--file", &chunks.text.file, "The UTF-8 text, or conversations as JSON lines");
  list_reading(list, chunks.text);
  list_conversations(list, chunks.text);
  list.add("-c,--ctx-size", &chunks.context, "Tokens in a chunk").at_least(kMinChunkTokens);
  list.add("--chunks", &chunks.count, "How many chunks to take; 0 or -1 for all").at_least(-1);
  list_micro_batch(list, chunks.micro_batch);
  list.add("-b,--batch-size", &chunks.batch, "A second bound on those").at_least(1);
  return file;
}

void list_options(OptionList& list, PerplexityOptions& options) {
  list_model(list, options.model);
  list_chunks(list, options.chunks);
  list_threads(list, options.run);
  list.add("--kl-divergence-base,--save-all-logits", &options.base_file,
           "Write the logits to this file, or with --kl-divergence read them");
  list.add("--kl-divergence", &options.divergence, "Compare with the base file, on its text")
      .needs("--kl-divergence-base");
  list.add("--base-format", &options.base_format,
           "Write the peers' logits, or hidden states, which take a hundredth of the room")
      .one_of({"logits", "states"})
      .needs("--kl-divergence-base");
  list.add("--base-model", &options.base_model, "The model of those states, if it has moved")
      .file()
      .needs("--kl-divergence");
  list.add("--resume", &options.resume, "Go on from where an interrupted run stopped");
  list_estimating(list, options.dry_run);
  list_resources(list, options.run);
  list_loading(list, options.run);
}

PerplexityResult measure_perplexity(const PerplexityOptions& options, Monitor& monitor) {
  check_options(options);
  if (options.chunks.text.file.empty() && !options.divergence)
    throw UsageError("name a text with -f");
  return PerplexityJob(options, monitor).run();
}

}  // namespace tileq
