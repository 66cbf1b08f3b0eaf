#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "quants/feedback.h"

namespace tileq {

// The sum of x x' over a matrix's inputs x, whose width is whole slices. Nothing depends on the
// number of threads.
class Covariance {
 public:
  explicit Covariance(int64_t width);

  void add(std::span<const float> rows, int threads);
  int64_t tokens() const { return tokens_; }

  // `damping` is how much an error counts in any direction, whatever the inputs, as a fraction of a
  // typical column's variance. Refuses inputs that were not finite.
  Feedback feedback(float damping) const;

 private:
  float at(int64_t i, int64_t j) const;

  int64_t width_;
  int64_t tokens_ = 0;
  Buffer sums_;  // Strips of 64 columns. Rows above a strip's first column are left out.
};

}  // namespace tileq
