#include "pipeline/evaluate/baseline.h"

#include <algorithm>
#include <cmath>

#include "models/context.h"
#include "models/model_graph.h"

namespace tileq {

HeldBaseline::HeldBaseline(const ModelData& model, const Backend& backend, const Chunks& chunks,
                           std::optional<int32_t> bos, int64_t batch,
                           const std::function<void(int64_t chunks_done)>& on_chunk) {
  const auto [body, head] = build_model_graph(model, chunks.context).split_before_head();
  vocabulary_ = head.nodes().back().width;
  width_ = body.nodes().back().width;
  {
    Context layers(body, backend, {batch, chunks.scored(), chunks.context});
    for (int64_t i = 0; i < chunks.count(); ++i) {
      layers.evaluate(chunks.inputs(i, bos), 0, chunks.scored(),
                      [&](int64_t /*first*/, std::span<const float> rows) {
                        rows_.insert(rows_.end(), rows.begin(), rows.end());
                      });
      on_chunk(i + 1);
    }
  }
  const int64_t most = std::min(batch, chunks.scored());
  head_ = backend.compile(head, {most, 1, most});
}

void HeldBaseline::prepare(int64_t first, int64_t count) const {
  first_ = first;
  logits_ = head_->run(
      {.count = count, .rows = std::span(rows_).subspan(first * width_, count * width_)});
}

Baseline::Record HeldBaseline::read(int64_t record) const {
  Record result{log_softmax(logits_.subspan((record - first_) * vocabulary_, vocabulary_)),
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
