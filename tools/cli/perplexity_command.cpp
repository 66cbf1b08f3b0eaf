#include <algorithm>

#include "tools/checkpoint/checkpoint.h"
#include "tools/cli/common.h"
#include "tools/evaluate/perplexity.h"
#include "tools/text/text.h"

namespace tileq::cli {
namespace {

// Scripts read these lines, so their labels and spacing are llama-perplexity's.
std::string divergence_report(Scores scores) {
  const auto line = [](std::string_view label, double value, double error) {
    return fmt::format("{}: {:10.6f} ± {:10.6f}\n", label, value, error);
  };
  const auto exponential = [&](std::string_view label, const Mean& mean) {
    return line(fmt::format("{:<30}", label), std::exp(mean.value()),
                std::exp(mean.value()) * mean.standard_error());
  };
  std::string text =
      exponential("Mean PPL(Q)", scores.loss) + exponential("Mean PPL(base)", scores.base_loss) +
      line(fmt::format("{:<30}", "Mean ln(PPL(Q)/PPL(base))"), scores.extra_loss.value(),
           scores.extra_loss.standard_error()) +
      exponential("Mean PPL(Q)/PPL(base)", scores.extra_loss) + "\n" +
      line("Mean    KLD", scores.divergence.value(), scores.divergence.standard_error());
  std::ranges::sort(scores.divergences);
  for (const auto& [label, fraction] : {std::pair{"Maximum", 1.0},
                                        {"99.9%", 0.999},
                                        {"99.0%", 0.99},
                                        {"95.0%", 0.95},
                                        {"90.0%", 0.9},
                                        {"Median", 0.5},
                                        {"Minimum", 0.0}}) {
    text += fmt::format("{:<7} KLD: {:10.6f}\n", label, quantile(scores.divergences, fraction));
  }
  return text + fmt::format("\nSame top p: {:6.3f} ± {:5.3f} %\n\n", 100 * scores.same_top.value(),
                            100 * scores.same_top.standard_error());
}

Chunks read_chunks(const PerplexityArguments& arguments, const Tokenizer& tokenizer) {
  std::string text = read_text_argument(arguments);
  if (text.ends_with('\n')) text.pop_back();
  if (arguments.escapes) {
    text = expand_escapes(text);
    concerning(arguments.file + ", with its \\x escapes expanded (see --no-escape)",
               [&] { check_utf8(text); });
  }
  return cut_chunks(tokenizer, text, arguments.context, arguments.chunks);
}

}  // namespace

void perplexity(const PerplexityArguments& arguments) {
  if (arguments.file.empty() && !arguments.divergence) throw UsageError("name a text with -f");
  ModelData data = open_and_warn(arguments.model, Need::kTokenizer);
  std::optional<LogitsReader> base;
  if (arguments.divergence) base.emplace(arguments.base_file);
  const auto [chunks, bos] = [&] {
    const Tokenizer tokenizer(data.metadata);
    return std::pair(base ? base->chunks() : read_chunks(arguments, tokenizer),
                     tokenizer.added_bos());
  }();
  const int64_t count =
      arguments.chunks > 0 ? std::min(arguments.chunks, chunks.count()) : chunks.count();
  Model model = load_model(
      data, arguments,
      {std::min(arguments.batch, arguments.micro_batch), chunks.scored(), chunks.context});
  log("scoring {} chunks of {} tokens{}", count, chunks.context,
      base ? ", from the base file" : "");

  std::optional<InterruptGuard> guard;
  std::optional<LogitsWriter> save;
  if (!base && !arguments.base_file.empty()) {
    log("saving the logits to {}", arguments.base_file);
    data.files.emplace_back(arguments.file);
    guard.emplace();
    save.emplace(arguments.base_file, chunks, model.vocabulary(), data.files);
  }
  const Scorer scorer{model, bos, arguments.threads, save ? &*save : nullptr,
                      base ? &*base : nullptr};
  Scores scores;
  const Stopwatch watch;
  for (int64_t i = 0; i < count; ++i) {
    scorer.add_chunk(chunks, i, scores);
    InterruptGuard::check();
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
  const double value = std::exp(scores.loss.value());
  print(fmt::format("Final estimate: PPL = {:.4f} +/- {:.5f}\n", value,
                    value * scores.loss.standard_error()));
}

}  // namespace tileq::cli
