// The ways to unpack one span of a block into a tile. Tile says what they leave there.
#pragma once

#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/unpacker.h"

namespace tileq::cpu {

template <class S>
TILEQ_INLINE typename S::Floats ratio_or_zero(float numerator, typename S::Floats denominator) {
  return denominator == 0.0F ? typename S::Floats{} : numerator / denominator;
}

// The scale gives up its last two bits, so that its product with kBias is exact. That
// product is finite for scales up to 1e31.
template <class S>
TILEQ_INLINE void store_scale(Tile& tile, int piece, int row, typename S::Floats scale) {
  if constexpr (!S::kSplitSums) {
    scale = S::from_bits((reinterpret_cast<typename S::Ints>(scale) + 2) & ~3);
    S::store(&tile.biases[piece][row], scale * -kBias);
  }
  S::store(&tile.scales[piece][row], scale);
}

template <class S>
TILEQ_INLINE void store_values(Tile& tile, int64_t slice, int step, int64_t row,
                               typename S::Ints values) {
  S::store_ints(&tile.values[slice * kSliceSteps + step][row * kStepWeights], values);
}

template <class S, PanelLayout kLayout>
TILEQ_INLINE void store_minimums(Tile& tile, int row, const Unpacker<S, kLayout>& weights) {
  if (!weights.has_minimums()) return;
  const int groups = weights.group_of(weights.slices(), 0);
  for (int g = 0, place = 0; g < groups; g += weights.group_slices(), ++place)
    S::store(&tile.negated_minimums[place][row], -weights.minimum(g));
}

// Nothing is rounded: a piece is a group.
template <class S, PanelLayout kLayout>
void copy_values(const Block& block, int64_t first, Tile& tile) {
  for (int row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    const auto scale = weights.scale();
    store_minimums<S>(tile, row, weights);
    for (int slice = 0; slice < weights.slices(); ++slice) {
      TILEQ_UNROLL
      for (int step = 0; step < kSliceSteps; step += kLayout.group_weights / kStepWeights) {
        const int group = weights.group_of(slice, step);
        store_scale<S>(tile, group, row, scale * weights.group_scale(group));
      }
      const auto codes = weights.read(slice);
      TILEQ_UNROLL
      for (int step = 0; step < kSliceSteps; ++step) {
        store_values<S>(tile, slice, step, row, weights.values(codes, step));
      }
    }
  }
}

// A piece lies within one float group, so nothing is rounded.
template <class S, PanelLayout kLayout>
void copy_groups(const Block& block, int64_t first, Tile& tile) {
  const int piece_slices = group_piece_weights(block.levels->coding) / kSliceWeights;
  for (int row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    for (int slice = 0, piece = 0; slice < weights.slices(); ++piece) {
      store_scale<S>(tile, piece, row, weights.group_scale(slice));
      const auto to_level = -weights.zero_less_offset(slice) * kEachByte;
      for (const int end = std::min(slice + piece_slices, weights.slices()); slice < end; ++slice) {
        const auto codes = weights.read(slice);
        TILEQ_UNROLL
        for (int step = 0; step < kSliceSteps; ++step) {
          store_values<S>(tile, slice, step, row,
                          S::add_bytes(weights.values(codes, step), to_level));
        }
      }
    }
  }
}

// The values stay as they are. fp16 scales become 12-bit multipliers, which is as much as the
// int32 sums have room for.
template <class S, PanelLayout kLayout>
void fold_into_multipliers(const Block& block, int64_t first, Tile& tile) {
  constexpr float kLargestMultiplier = 4095;
  static_assert(2.0 * 32767 * kLargestMultiplier * kSplitTileScaleWeights / kSplitTileChain <
                0x1p31);
  constexpr int kChainSteps = kSplitTileChain / kStepWeights;
  for (int row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    const auto scale = kLayout.has_integer_scales()
                           ? weights.scale()
                           : weights.largest_group_scale() / kLargestMultiplier;
    const auto inverse = kLayout.has_integer_scales() ? S::splat(1.0F) : ratio_or_zero<S>(1, scale);
    store_minimums<S>(tile, row, weights);
    for (int piece = 0; piece < kSpanWeights / kSplitTileScaleWeights; ++piece) {
      store_scale<S>(tile, piece, row, scale);
    }
    for (int slice = 0; slice < weights.slices(); ++slice) {
      const auto codes = weights.read(slice);
      TILEQ_UNROLL
      for (int step = 0; step < kSliceSteps; ++step) {
        store_values<S>(tile, slice, step, row, weights.values(codes, step));
        if (step % kChainSteps != 0) continue;
        const int group = weights.group_of(slice, step);
        S::store_ints(&tile.multipliers[(slice * kSliceSteps + step) / kChainSteps][row],
                      kLayout.has_integer_scales()
                          ? weights.multiplier(group)
                          : S::in_both_halves(S::round(weights.group_scale(group) * inverse)));
      }
    }
  }
}

// The value is kTileOffset - level * group scale, which always fits its byte. So two codes can be
// multiplied as one 16-bit number: whatever the lower carries into the higher, the addend takes
// back.
template <class S, PanelLayout kLayout>
void fold_exactly(const Block& block, int64_t first, Tile& tile) {
  using Ints = typename S::Ints;
  const int offset = block.levels->offset;
  for (int row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    store_scale<S>(tile, 0, row, -weights.scale());
    for (int slice = 0; slice < weights.slices(); ++slice) {
      Ints factor{};
      Ints addend{};
      const auto codes = weights.read(slice);
      TILEQ_UNROLL
      for (int step = 0; step < kSliceSteps; ++step) {
        if (step * kStepWeights % kLayout.group_weights == 0) {
          factor = S::in_both_halves(-weights.integer_scale(weights.group_of(slice, step)));
          addend = S::multiply_add_halves(factor, S::in_both_halves(S::splat(-offset * 0x0101)),
                                          S::splat(kTopBits));
        }
        const Ints values = S::multiply_add_halves(weights.values(codes, step), factor, addend);
        store_values<S>(tile, slice, step, row, values ^ (S::kSignedDots ? kTopBits : 0));
      }
    }
  }
}

// Each weight is worked out in sixteen bits, of which the upper eight are its value.
template <class S>
TILEQ_INLINE typename S::Ints values_with_minimum(typename S::Ints codes, typename S::Ints factor,
                                                  typename S::Ints addend) {
  constexpr int32_t kLowBytes = 0x00FF00FF;
  const auto even = S::multiply_add_halves(codes & kLowBytes, factor, addend);
  const auto odd = S::multiply_add_halves(S::shift_right(codes, 8) & kLowBytes, factor, addend);
  return ((S::shift_right(even, 8) & kLowBytes) | (odd & ~kLowBytes)) ^
         (S::kSignedDots ? kTopBits : 0);
}

// The four values that 2-bit codes can have fit in their row's lane, and are looked up there.
template <class S, PanelLayout kLayout>
void fold_with_minimums(const Block& block, int64_t first, Tile& tile) {
  using Ints = typename S::Ints;
  static_assert(kLayout.code_bits <= 5);
  constexpr int32_t kZero = kTileOffset * 256 + 128;  // With half a step, for rounding.
  Ints lane_starts{};
  for (int lane = 0; lane < S::kLanes; ++lane) lane_starts[lane] = 4 * lane * kEachByte;
  for (int row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    const auto scale = weights.scale();
    typename S::Floats reach{};
    for (int group = 0; group < weights.group_of(weights.slices(), 0); ++group) {
      const auto top = scale * weights.group_scale(group) * float{kLayout.largest_level};
      const auto minimum = weights.minimum(group);
      reach = S::max(reach, S::max(S::abs(top - minimum), S::abs(minimum)));
    }
    store_scale<S>(tile, 0, row, reach * (1.0F / 127));
    const auto inverse = ratio_or_zero<S>(127 * 256, reach);
    for (int slice = 0; slice < weights.slices(); ++slice) {
      Ints factor{};
      Ints addend{};
      const auto codes = weights.read(slice);
      TILEQ_UNROLL
      for (int step = 0; step < kSliceSteps; ++step) {
        if (step * kStepWeights % kLayout.group_weights == 0) {
          const int group = weights.group_of(slice, step);
          factor = S::in_both_halves(S::round(scale * weights.group_scale(group) * inverse));
          addend = S::in_both_halves(kZero - S::round(weights.minimum(group) * inverse));
        }
        const Ints bytes = weights.values(codes, step);
        store_values<S>(
            tile, slice, step, row,
            kLayout.code_bits == 2
                ? S::look_up(values_with_minimum<S>(S::splat(0x03020100), factor, addend),
                             bytes | lane_starts)
                : values_with_minimum<S>(bytes, factor, addend));
      }
    }
  }
}

// Levels, stretched until they nearly fill a signed byte or exceed it, are multiplied by their
// group's fraction of the largest scale, and rounded.
template <class S, PanelLayout kLayout>
void fold_into_values(const Block& block, int64_t first, Tile& tile) {
  using Ints = typename S::Ints;
  constexpr int kStretch = std::bit_width(123U / kLayout.largest_level);
  // With powers of two, a fraction that is one too leaves the larger groups exact.
  constexpr float kLargestFraction =
      kLayout.has_power_scales()
          ? 16384
          : std::min(32767.0F, 32768.0F * 127 / (kLayout.largest_level << kStretch));
  const Ints to_signed =
      S::splat(static_cast<int32_t>((-block.levels->offset & 255) * 0x01010101U)) ^
      kFlip<S, kLayout>;
  for (int row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    const auto largest = weights.largest_group_scale();
    const auto to_fraction = ratio_or_zero<S>(kLargestFraction, largest);
    store_scale<S>(tile, 0, row,
                   weights.scale() * largest * (32768 / kLargestFraction / (1 << kStretch)));
    for (int slice = 0; slice < weights.slices(); ++slice) {
      Ints fraction{};
      Ints addend{};
      const auto codes = weights.read(slice);
      TILEQ_UNROLL
      for (int step = 0; step < kSliceSteps; ++step) {
        if (step * kStepWeights % kLayout.group_weights == 0) {
          const int group = weights.group_of(slice, step);
          // The inverse of a power of two can overflow.
          const auto own = kLayout.has_power_scales()
                               ? weights.group_scale(group) / S::max(largest, S::splat(0x1p-126F)) *
                                     kLargestFraction
                               : weights.group_scale(group) * to_fraction;
          fraction = S::in_both_halves(S::round(own));
        }
        if (step * kStepWeights % (kLayout.has_shifts() ? kLayout.shift_weights : kSliceWeights) ==
            0)
          addend = S::add_bytes(to_signed, weights.shifts(slice, step));
        const Ints levels = S::add_bytes(weights.unshifted(codes, step), addend);
        store_values<S>(
            tile, slice, step, row,
            S::scale_bytes(levels, kStretch, fraction) ^ (S::kSignedDots ? 0 : kTopBits));
      }
    }
  }
}

}  // namespace tileq::cpu
