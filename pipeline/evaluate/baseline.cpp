#include "pipeline/evaluate/baseline.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace tileq {

HeadBaseline::HeadBaseline(const Graph& head, const Backend& backend, const Chunks& chunks,
                           int64_t batch, ChunkStates states)
    : scored_(chunks.scored()), states_(std::move(states)) {
  const int64_t most = std::min(batch, scored_);
  head_ = backend.compile(head, {most, 1, most});
}

void HeadBaseline::prepare(int64_t first, int64_t count) const {
  if (first / scored_ != chunk_) {
    rows_ = states_(first / scored_);
    chunk_ = first / scored_;
  }
  const int64_t width = std::ssize(rows_) / scored_;
  first_ = first;
  logits_ = head_->run(
      {.count = count, .rows = std::span(rows_).subspan(first % scored_ * width, count * width)});
}

Baseline::Record HeadBaseline::read(int64_t record) const {
  Record result{log_softmax(logits_.subspan((record - first_) * vocabulary(), vocabulary())),
                -INFINITY};
  if (!std::isfinite(result.log_probabilities[0])) fail("the base model's logits are not finite");
  return result;
}

double log_sum_exp(std::span<const float> logits) {
  const float largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

std::vector<float> log_softmax(std::span<const float> logits) {
  const double log_total = log_sum_exp(logits);
  std::vector<float> result(logits.size());
  for (size_t i = 0; i < logits.size(); ++i) result[i] = static_cast<float>(logits[i] - log_total);
  return result;
}

double small_divergence(std::span<const float> expected, std::span<const float> logits) {
  constexpr float kNegligible = -12;
  double total = 0;
  double sum = 0;
  double squares = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (expected[i] < kNegligible) continue;
    const double probability = std::exp(expected[i]);
    const double change = double{logits[i]} - expected[i];
    total += probability;
    sum += probability * change;
    squares += probability * change * change;
  }
  return total == 0 ? 0 : std::max(squares - sum * sum / total, 0.0) / 2;
}

}  // namespace tileq
