#include "pipeline/calibrate/covariance.h"

#include "pipeline/calibrate/factoring.h"

namespace tileq {

void Covariance::add(std::span<const float> rows, int threads) {
  sums_->add(rows, threads);
  tokens_ += std::ssize(rows) / width_;
}

Feedback Covariance::feedback(float damping) const {
  sums_->finish();
  std::vector<float> variances(width_);
  for (int64_t j = 0; j < width_; ++j) variances[j] = sums_->at(j, j);
  // Correlations that were seen in few tokens are partly chance, so they are shrunk.
  const float shrinkage = 0.01F + 2 * static_cast<float>(width_) / static_cast<float>(tokens_);
  return factor_covariance(variances, [&](int64_t i, int64_t j) { return sums_->at(i, j); },
                           {shrinkage, damping});
}

}  // namespace tileq
