#pragma once

#include <span>
#include <vector>

#include "ggml/backend.h"
#include "quants/feedback.h"

namespace tileq {

// The sum of x x' over a matrix's inputs x, whose width is whole slices. Nothing depends on the
// number of threads.
class Covariance {
 public:
  // It is summed on the backend's device.
  Covariance(int64_t width, const Backend& backend) : width_(width), sums_(backend.gram(width)) {}

  void add(std::span<const float> rows, int threads);
  int64_t tokens() const { return tokens_; }

  // `damping` is how much an error counts in any direction, whatever the inputs, as a fraction of a
  // typical column's variance. Refuses inputs that were not finite. No rows may follow.
  Feedback feedback(float damping) const;

 private:
  int64_t width_;
  int64_t tokens_ = 0;
  std::unique_ptr<Gram> sums_;
};

}  // namespace tileq
