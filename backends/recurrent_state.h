// What the backends' recurrent states have in common.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"
#include "ggml/state.h"

namespace tileq {

// A fixed number of floats for each sequence, which every token overwrites. Every backend orders
// them alike, so they are their own saved form. An empty sequence's floats are stale: a step takes
// them for zeros at position 0.
class RecurrentState : public LayerState {
 public:
  RecurrentState(int64_t floats, const Limits& limits)
      : floats_(floats), bytes_(checked_product(limits.sequences, floats * kFloatBytes)) {}

  int64_t floats() const { return floats_; }
  int64_t bytes() const final { return bytes_; }
  bool is_recurrent() const final { return true; }
  int64_t earliest(int64_t length) const final { return length; }
  int64_t saved_bytes(Extent extent) const final {
    return extent.length == 0 ? 0 : floats_ * kFloatBytes;
  }

 private:
  static constexpr int64_t kFloatBytes = sizeof(float);

  int64_t floats_;
  int64_t bytes_;
};

}  // namespace tileq
