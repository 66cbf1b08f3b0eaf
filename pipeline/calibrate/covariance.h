#pragma once

#include <span>
#include <vector>

#include "backends/cpu/gram.h"
#include "quants/feedback.h"

namespace tileq {

// The sum of x x' over a matrix's inputs x, whose width is whole slices. Nothing depends on the
// number of threads.
class Covariance {
 public:
  explicit Covariance(int64_t width) : width_(width), sums_(width) {}

  void add(std::span<const float> rows, int threads);
  int64_t tokens() const { return tokens_; }

  // `damping` is how much an error counts in any direction, whatever the inputs, as a fraction of a
  // typical column's variance. Refuses inputs that were not finite.
  Feedback feedback(float damping) const;

 private:
  int64_t width_;
  int64_t tokens_ = 0;
  cpu::GramMatrix sums_;
};

}  // namespace tileq
