// Brings each row of a tile under one scale. Lane t takes the whole of slice t of its two rows.
#pragma once

#include "backends/cuda/kernels/codewords.h"

namespace tileq::cuda::TILEQ_TARGET {

// The four weights that a group of 2-bit codes can have, as fp16. A minimum can cancel nearly all
// of a scaled level, so it is taken off in fp32.
class FourWeights {
 public:
  TILEQ_DEVICE FourWeights(float scale, float minimum, float inverse, float addend) {
    const auto weight = [&](float code) {
      return fmaf(fmaf(code, scale, -minimum), inverse, addend);
    };
    lower_ = pack_halves(weight(0), weight(1));
    upper_ = pack_halves(weight(2), weight(3));
  }

  TILEQ_DEVICE Words<2> of_quad(uint32_t codes) const {
    const uint32_t selectors = codes * 0x22 + 0x10 * kEachByte;  // Bytes 2 * code and the next.
    return {{permute(lower_, upper_, selectors), permute(lower_, upper_, selectors >> 16)}};
  }

 private:
  uint32_t lower_;
  uint32_t upper_;
};

// Calls emit(h, q, first two, second two) with quad q of row g + 8h as fp16: weight / scale[h] +
// addend, where the quotient is within +-127.
template <class L, class Emit>
TILEQ_DEVICE void fold_codes(const Tile<L>& tile, float addend, float (&scale)[2],
                             const Emit& emit) {
  constexpr Layout kLayout = L::layout();
  constexpr int kGroups = kLayout.slice_groups();
  constexpr bool kRealLevels = kLayout.is_grouped() && kLayout.has_table;
  // A zero point comes off the codes, where that is exact, even if int8 needs it as a minimum.
  constexpr int kShift = kLayout.has_zeros ? 1 : kLayout.shift;
  constexpr bool kMinimums = kLayout.has_minimums && !kLayout.has_zeros;
  // A byte under this is the fp16 number 1024 + byte.
  constexpr uint32_t kExponent = 0x64;
  constexpr uint32_t kMinusOffsets = (0xE400 + kLayout.offset) * 0x10001U;
  const SliceScales<L> scales = tile.own_scales();
  TILEQ_UNROLLED
  for (int h = 0; h < 2; ++h) {
    float largest = 0;
    TILEQ_UNROLLED
    for (int group = 0; group < kGroups; ++group) {
      float reach = fabsf(scales.scale[h][group]) * tile.reach();
      if (kLayout.has_minimums) reach = fmaf(fabsf(scales.minimum[h][group]), 1.0F / 127, reach);
      largest = fmaxf(largest, reach);
    }
    scale[h] = max_of_lanes(largest, kTileSlices);
    // Powers of two reach below the normal floats, which have no reciprocal.
    if constexpr (kLayout.has_power_scales()) scale[h] = fmaxf(scale[h], 0x1p-126F);
    const float inverse =
        reciprocal(kLayout.has_power_scales() ? scale[h] : fmaxf(scale[h], 0x1p-60F));
    uint32_t quads[8];
    uint32_t high_bytes[8];
    tile.template own_slice<kRealLevels ? kLowBytesTable : 0>(h, quads);
    if constexpr (kRealLevels) tile.template own_slice<kHighBytesTable>(h, high_bytes);
    TILEQ_UNROLLED
    for (int group = 0; group < kGroups; ++group) {
      if constexpr (kMinimums && kLayout.code_bits == 2) {
        static_assert(kLayout.offset == 0 && kShift == 0);
        const FourWeights weights(scales.scale[h][group], scales.minimum[h][group], inverse,
                                  addend);
        TILEQ_UNROLLED
        for (int q = group * 8 / kGroups; q < (group + 1) * 8 / kGroups; ++q) {
          const Words<2> pairs = weights.of_quad(quads[q]);
          emit(h, q, pairs.at[0], pairs.at[1]);
        }
      } else {
        const float ratio = scales.scale[h][group] * inverse;
        const float start = kMinimums ? addend - scales.minimum[h][group] * inverse : addend;
        const uint32_t ratios = pack_halves(ratio, ratio);
        const uint32_t starts = pack_halves(start, start);
        const uint32_t to_level = kMinusOffsets - scales.shifted[h][group] * (kShift * 0x10001U);
        TILEQ_UNROLLED
        for (int q = group * 8 / kGroups; q < (group + 1) * 8 / kGroups; ++q) {
          const auto pair = [&](uint32_t first) {
            const uint32_t levels =
                kRealLevels
                    ? permute(quads[q], high_bytes[q], 0x5140 + first * 0x1111)
                    : add_halves(permute(quads[q], kExponent, 0x4140 + first * 0x0101), to_level);
            return fma_halves(levels, ratios, starts);
          };
          emit(h, q, pair(0), pair(2));
        }
      }
    }
  }
}

// The same for a tile of floats, with no addend, and quotients within fp16.
template <class L, class Emit>
TILEQ_DEVICE void fold_floats(const uint8_t* tile, float (&scale)[2], const Emit& emit) {
  constexpr Layout kLayout = L::layout();
  constexpr int kQuadsAtOnce = 4 / kLayout.element_bytes();
  TILEQ_UNROLLED
  for (int h = 0; h < 2; ++h) {
    const int row = lane_row() + 8 * h;
    scale[h] = kLayout.element == Element::kFloat16
                   ? 1
                   : load<float>(tile + kLayout.normalizers_at() + 4 * Layout::paired(row));
    const float inverse = as_float(0x7F000000 - as_bits(scale[h]));  // Of a power of two.
    const auto narrow = [&](uint32_t low, uint32_t high) {
      return pack_halves(as_float(low) * inverse, as_float(high) * inverse);
    };
    TILEQ_UNROLLED
    for (int q = 0; q < 8; q += kQuadsAtOnce) {
      auto words = load<Words<4>>(tile + kLayout.element_at(row, lane_column() * kSliceColumns) +
                                  kLayout.element_at(0, 4 * q));
      if constexpr (kLayout.element == Element::kFloat32) {
        emit(h, q, narrow(words.at[0], words.at[1]), narrow(words.at[2], words.at[3]));
      } else {
        if constexpr (kLayout.element == Element::kBfloat16) {
          TILEQ_UNROLLED
          for (uint32_t& pair : words.at) pair = narrow(pair << 16, pair & 0xFFFF0000);
        }
        emit(h, q, words.at[0], words.at[1]);
        emit(h, q + 1, words.at[2], words.at[3]);
      }
    }
  }
}

template <class L, class Emit>
TILEQ_DEVICE void fold_to_halves(const Tile<L>& tile, float (&scale)[2], const Emit& emit) {
  if constexpr (L::layout().is_coded()) {
    fold_codes(tile, 0, scale, emit);
  } else {
    fold_floats<L>(tile.bytes, scale, emit);
  }
}

}  // namespace tileq::cuda::TILEQ_TARGET
