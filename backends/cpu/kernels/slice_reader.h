// A slice reader turns a slice's codes into values, for Unpacker. It is made from the Levels. Its
// `read` does the work that steps share, and returns Parts. Its `values` makes one step from those.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

inline constexpr int32_t kEachByte = 0x01010101;
inline constexpr auto kTopBits = static_cast<int32_t>(0x80808080);

// Where both operands of a dot product are signed, wide values lose 128 by this. Readers of a table
// of levels apply it, for free, and Unpacker does so for the others.
template <class S, PanelLayout kLayout>
inline constexpr int32_t kFlip = S::kSignedDots&& kLayout.has_wide_values() ? kTopBits : 0;

// One vector's worth of a slice's rows, from `row` on.
template <class S>
struct SliceRows {
  TILEQ_INLINE typename S::Ints load(int64_t at) const {
    return S::load_ints(bytes + at + row * kStepWeights);
  }

  const uint8_t* bytes;
  int64_t row;
};

template <class S, int kCount>
struct SliceParts {
  typename S::Ints parts[kCount];
  typename S::Ints signs;
};

template <class S>
TILEQ_INLINE typename S::Ints move_bit(typename S::Ints bits, int from, int to) {
  if (from == to) return bits;
  return from > to ? S::shift_right(bits, from - to) : S::shift_left(bits, to - from);
}

}  // namespace tileq::cpu
