#include <algorithm>

#include "models/checkpoint/checkpoint.h"
#include "tools/cli/common.h"
#include "tools/cli/text_input.h"
#include "tools/report/divergence_report.h"

namespace tileq::cli {

void perplexity(const PerplexityArguments& arguments) {
  if (arguments.file.empty() && !arguments.divergence) throw UsageError("name a text with -f");
  ModelData data = open_to_run(arguments.model, arguments);
  std::optional<LogitsReader> base;
  if (arguments.divergence) base.emplace(arguments.base_file);
  const auto [chunks, bos] = [&] {
    const Tokenizer tokenizer(data.metadata);
    if (base) return std::pair(base->chunks(), tokenizer.added_bos());
    auto tokens = TextInput(arguments).tokens(tokenizer, arguments.context, arguments.chunks);
    return std::pair(cut_chunks(std::move(tokens), arguments.context, arguments.chunks),
                     tokenizer.added_bos());
  }();
  const int64_t count =
      arguments.chunks > 0 ? std::min(arguments.chunks, chunks.count()) : chunks.count();
  Context model = load_model(
      data, arguments,
      {std::min(arguments.batch, arguments.micro_batch), chunks.scored(), chunks.context});
  log("scoring {} chunks of {} tokens{}", count, chunks.context,
      base ? ", from the base file" : "");

  std::optional<LogitsWriter> save;
  if (!base && !arguments.base_file.empty()) {
    log("saving the logits to {}", arguments.base_file);
    data.files.emplace_back(arguments.file);
    save.emplace(arguments.base_file, chunks, model.vocabulary(), data.files);
  }
  const Scorer scorer{model, bos, arguments.threads, save ? &*save : nullptr,
                      base ? &*base : nullptr};
  Scores scores;
  const Stopwatch watch;
  for (int64_t i = 0; i < count; ++i) {
    scorer.add_chunk(chunks, i, scores);
    print(fmt::format("[{}]{:.4f},", i + 1, std::exp(scores.loss.value())));
  }
  if (save) save->commit();

  print("\n");
  log("{:.1f} s, {:.0f} tokens/s", watch.seconds(),
      static_cast<double>(count * chunks.context) / watch.seconds());
  log_activity(model);
  if (scores.clipped > 0) {
    log("warning: {} true tokens lie below what the base file holds, so PPL(base) is too low",
        scores.clipped);
  }
  if (base) print(divergence_report(scores));
  print(final_estimate(scores.loss));
}

}  // namespace tileq::cli
