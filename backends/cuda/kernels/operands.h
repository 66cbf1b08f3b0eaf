// A tile, unpacked into the A operands of mma or wgmma, with one scale for each row. The order of
// columns in an instruction is then free, and lane t supplies slice t.
#pragma once

#include "backends/cuda/kernels/fold.h"

namespace tileq::cuda::TILEQ_TARGET {

// Group scales are folded into int8, whatever the size of a group.
struct ByteOperand {
  static constexpr int kSteps = 4;
  static constexpr bool serves(const Layout& layout) { return layout.folds; }

  Words<4> values[kSteps];
  float scales[2];

  template <class L>
  TILEQ_DEVICE void unpack(const Tile<L>& tile) {
    // With one scale for the whole tile column, there is nothing to round.
    if constexpr (L::layout().scale_slices == kTileSlices) {
      const SliceScales<L> own = tile.own_scales();
      uint32_t quads[2][8];
      tile.signed_slices(own, quads);
      TILEQ_UNROLLED
      for (int h = 0; h < 2; ++h) {
        TILEQ_UNROLLED
        for (int q = 0; q < 8; ++q) values[q / 2].at[q % 2 * 2 + h] = quads[h][q];
        scales[h] = own.scale[h][0];
      }
    } else {
      // fp16 numbers around 1536 are integers, whose low byte is the difference as an int8.
      fold_codes(tile, 1536, scales, [&](int h, int q, uint32_t first, uint32_t second) {
        values[q / 2].at[q % 2 * 2 + h] = permute(first, second, 0x6420);
      });
    }
  }
};

// Folded likewise, but into fp16, and scaled to fit its range.
struct HalfOperand {
  static constexpr int kSteps = 8;
  static constexpr bool serves(const Layout& /*layout*/) { return true; }

  Words<4> values[kSteps];
  float scales[2];

  template <class L>
  TILEQ_DEVICE void unpack(const Tile<L>& tile) {
    fold_to_halves(tile, scales, [&](int h, int q, uint32_t first, uint32_t second) {
      values[q].at[h] = first;
      values[q].at[2 + h] = second;
    });
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
