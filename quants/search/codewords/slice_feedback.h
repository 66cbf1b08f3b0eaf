#pragma once

#include <span>

#include "quants/search/codewords/trial.h"

namespace tileq::search {

// Feedback rounds a slice's columns one by one, in an order of its own, but codewords round them an
// octet at a time, in the order of `columns`. This is the same cost in those terms.
struct SliceFeedback {
  // For the slice that starts at place `first` of the feedback's order.
  SliceFeedback(const Feedback& feedback, std::span<const float> column_importance, int64_t first,
                std::span<const int> columns);

  std::array<int, kSliceWeights> places{};  // Of each weight in the feedback's order, from `first`.
  std::array<float, kSliceWeights> importance{};
  GroupFactor moves{};  // See GroupTask.
};

}  // namespace tileq::search
