#include "models/sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace tileq {

int32_t Sampler::pick(std::span<const float> logits, std::span<const int32_t> history) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    fail("the model's logits are not finite");
  }
  if (options_.repeat_penalty == 1) return draw(logits);
  std::vector<float> penalized(logits.begin(), logits.end());
  for (const int32_t id : history.last(std::min(options_.repeat_window, std::ssize(history)))) {
    if (id < 0 || id >= std::ssize(logits)) continue;
    // From the original, so that a token pays once however often it came.
    const double factor = logits[id] > 0 ? 1 / options_.repeat_penalty : options_.repeat_penalty;
    penalized[id] = static_cast<float>(std::clamp<double>(logits[id] * factor, -FLT_MAX, FLT_MAX));
  }
  return draw(penalized);
}

int32_t Sampler::draw(std::span<const float> logits) {
  if (options_.temperature == 0) {
    return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  }

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const int64_t kept =
      options_.top_k > 0 ? std::min(options_.top_k, std::ssize(ids)) : std::ssize(ids);
  std::partial_sort(ids.begin(), ids.begin() + kept, ids.end(),
                    [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  const auto weight = [&](int64_t i, double temperature) {
    return std::exp((double{logits[ids[i]]} - logits[ids[0]]) / temperature);
  };
  double total = 0;
  for (int64_t i = 0; i < kept; ++i) total += weight(i, 1);
  std::vector<double> weights;
  double sum = 0;
  for (int64_t i = 0; i < kept && weight(i, 1) >= options_.min_p; ++i) {
    weights.push_back(weight(i, options_.temperature));
    sum += weight(i, 1);
    if (options_.top_p < 1 && sum >= options_.top_p * total) break;
  }
  return ids[std::discrete_distribution<size_t>(weights.begin(), weights.end())(engine_)];
}

}  // namespace tileq
