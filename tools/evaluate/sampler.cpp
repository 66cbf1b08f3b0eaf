#include "tools/evaluate/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace tileq {

int32_t Sampler::pick(std::span<const float> logits) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    fail("the model's logits are not finite");
  }
  if (options_.temperature == 0) {
    return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  }

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const int64_t kept =
      options_.top_k > 0 ? std::min(options_.top_k, std::ssize(ids)) : std::ssize(ids);
  std::partial_sort(ids.begin(), ids.begin() + kept, ids.end(),
                    [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  std::vector<double> weights(kept);
  for (int64_t i = 0; i < kept; ++i) {
    weights[i] = std::exp((double{logits[ids[i]]} - logits[ids[0]]) / options_.temperature);
  }
  return ids[std::discrete_distribution<size_t>(weights.begin(), weights.end())(engine_)];
}

}  // namespace tileq
