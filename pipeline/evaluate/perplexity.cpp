#include "pipeline/evaluate/perplexity.h"

#include <algorithm>

#include "base/parallel.h"

namespace tileq {
namespace {

void compare(std::span<const float> logits, double log_total, int64_t top,
             const Baseline::Record& base, int32_t truth, TokenScore& score) {
  constexpr float kNegligible = -16;  // llama-perplexity leaves out the same terms.
  const std::vector<float>& expected = base.log_probabilities;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (expected[i] > kNegligible) {
      // Rounded as the base's are, so that equal logits give exactly 0.
      const auto own = static_cast<float>(logits[i] - log_total);
      score.divergence += std::exp(expected[i]) * (double{expected[i]} - own);
    }
  }
  const float best = std::ranges::max(expected);
  score.base_loss = -expected[truth];
  score.same_top = expected[top] == best;
  score.clipped = expected[truth] == base.floor && best - base.floor > -kNegligible - 0.01F;
}

}  // namespace

Chunks cut_chunks(std::vector<int32_t> tokens, int64_t context, int64_t max_chunks) {
  if (context < kMinChunkTokens) {
    fail("a context of ", context, " leaves nothing to score; the least is ", kMinChunkTokens);
  }
  Chunks chunks{context, std::move(tokens)};
  if (chunks.count() < 2) {
    fail("the text has ", chunks.tokens.size(), " tokens, but a context of ", context,
         " needs at least ", 2 * context, ". Use a longer text, or a smaller -c");
  }
  chunks.tokens.resize(context *
                       (max_chunks > 0 ? std::min(max_chunks, chunks.count()) : chunks.count()));
  return chunks;
}

Summary summarize(const Scores& scores) {
  Summary summary{scores.loss.count(), perplexity_of(scores.loss), perplexity_error(scores.loss)};
  if (scores.divergences.empty()) return summary;
  std::vector<double> sorted = scores.divergences;
  std::ranges::sort(sorted);
  summary.kld = scores.divergence.value();
  summary.kld_error = scores.divergence.standard_error();
  summary.kld_p99 = quantile(sorted, 0.99);
  summary.same_top = scores.same_top.value();
  return summary;
}

std::vector<TokenScore> Scorer::score(const Chunks& chunks, int64_t index,
                                      const ChunkLogits& logits_of) const {
  if (base != nullptr && base->vocabulary() != vocabulary) {
    fail("the base file has a vocabulary of ", base->vocabulary(), ", but this model's is ",
         vocabulary);
  }
  const auto truths = chunks.chunk(index).last(chunks.scored());

  std::vector<TokenScore> results(truths.size());
  const auto score_token = [&](int64_t i, std::span<const float> logits) {
    if (truths[i] < 0 || truths[i] >= vocabulary) {
      fail("token ", truths[i], " is outside the vocabulary of ", vocabulary);
    }
    const int64_t top = std::ranges::max_element(logits) - logits.begin();
    const double log_total = log_sum_exp(logits);
    results[i].loss = log_total - logits[truths[i]];
    if (!std::isfinite(results[i].loss)) {
      fail("the model's logits are not finite in chunk ", index + 1);
    }
    const int64_t record = index * chunks.scored() + i;
    if (save) save(record, logits_record(logits, log_total));
    if (base != nullptr) compare(logits, log_total, top, base->read(record), truths[i], results[i]);
  };
  logits_of([&](int64_t first, std::span<const float> rows) {
    if (base != nullptr)
      base->prepare(index * chunks.scored() + first, std::ssize(rows) / vocabulary);
    parallel_for(threads, std::ssize(rows) / vocabulary, [&](int64_t i) {
      score_token(first + i, rows.subspan(i * vocabulary, vocabulary));
    });
  });
  return results;
}

void Scores::add(std::span<const TokenScore> tokens, bool has_base) {
  for (const TokenScore& token : tokens) {
    loss.add(token.loss);
    if (!has_base) continue;
    base_loss.add(token.base_loss);
    extra_loss.add(token.loss - token.base_loss);
    divergence.add(token.divergence);
    same_top.add(token.same_top ? 1 : 0);
    divergences.push_back(token.divergence);
    probability_changes.push_back(std::exp(-token.loss) - std::exp(-token.base_loss));
    clipped += token.clipped ? 1 : 0;
  }
}

}  // namespace tileq
