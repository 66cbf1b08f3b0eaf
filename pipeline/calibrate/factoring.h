#pragma once

#include <functional>
#include <span>

#include "quants/feedback.h"

namespace tileq {

// How far a covariance is trusted. Both raise its diagonal.
struct Damping {
  float shrinkage;  // By this fraction of itself, which weakens all correlations alike.
  float floor;      // By this fraction of a typical column's variance.
};

// The feedback for inputs of these variances, whose number is whole slices. `covariance` is asked
// only about two different columns. Refuses values that are not finite.
Feedback factor_covariance(std::span<const float> variances,
                           const std::function<float(int64_t i, int64_t j)>& covariance,
                           Damping damping);

}  // namespace tileq
