#include <fmt/format.h>

#include <algorithm>

#include "pipeline/jobs/scoring.h"

namespace tileq {
namespace {

struct ScoredText {
  Chunks chunks;
  std::optional<int32_t> bos;
};

// A base file holds its own.
ScoredText load_text(const ChunkOptions& options, const ModelData& data, const LogitsReader* base,
                     Monitor& monitor) {
  const Tokenizer tokenizer(data.metadata);
  if (base != nullptr) return {base->chunks(), tokenizer.added_bos()};
  auto tokens =
      TextInput(options.text, monitor).tokens(data, tokenizer, options.context, options.count);
  return {cut_chunks(std::move(tokens), options.context, options.count), tokenizer.added_bos()};
}

}  // namespace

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
  list_loading(list, options.run);
}

PerplexityResult measure_perplexity(const PerplexityOptions& options, Monitor& monitor) {
  check_options(options);
  const ChunkOptions& wanted = options.chunks;
  if (wanted.text.file.empty() && !options.divergence) throw UsageError("name a text with -f");
  ModelData data = open_to_run(options.model, options.run, monitor);
  const auto base =
      options.divergence ? std::make_unique<LogitsReader>(options.base_file) : nullptr;
  const auto [chunks, bos] = load_text(wanted, data, base.get(), monitor);
  const int64_t count = wanted.count > 0 ? std::min(wanted.count, chunks.count()) : chunks.count();
  Context model = load_model(data, options.run,
                             {wanted.tokens_at_once(), chunks.scored(), chunks.context}, monitor);
  monitor.log(concat("scoring ", count, " chunks of ", chunks.context, " tokens",
                     base ? ", from the base file" : ""));

  std::unique_ptr<LogitsWriter> save;
  if (!base && !options.base_file.empty()) {
    monitor.log("saving the logits to " + options.base_file);
    data.files.emplace_back(wanted.text.file);
    save =
        std::make_unique<LogitsWriter>(options.base_file, chunks, model.vocabulary(), data.files);
  }
  const Scorer scorer{model, bos, options.run.threads, save.get(), base.get()};
  Scores scores;
  const Stopwatch watch;
  monitor.advance({Stage::kScoring, 0, count});
  for (int64_t i = 0; i < count; ++i) {
    scorer.add_chunk(chunks, i, scores);
    refuse_changes(data);
    monitor.advance({Stage::kScoring, i + 1, count, scores.loss});
  }
  if (save) save->commit();
  monitor.finish(Stage::kScoring);

  monitor.log(fmt::format("{:.1f} s, {:.0f} tokens/s", watch.seconds(),
                          static_cast<double>(count * chunks.context) / watch.seconds()));
  log_activity(model, monitor);
  if (scores.clipped > 0) {
    monitor.warn(
        concat(scores.clipped,
               " true tokens lie below what the base file holds, so PPL(base) is too low"));
  }
  return {std::move(scores), count, chunks.context};
}

}  // namespace tileq
