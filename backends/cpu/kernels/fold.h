// Fills tiles for the folded kernel. Tile says what they hold.
#pragma once

#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/unpacker.h"

namespace tileq::cpu {

template <class S>
TILEQ_INLINE typename S::Floats ratio_or_zero(float numerator, typename S::Floats denominator) {
  return denominator == 0.0F ? typename S::Floats{} : numerator / denominator;
}

// A piece lies within one run, so nothing is rounded.
template <class S, PanelLayout kLayout>
void copy_runs(const Panel& panel, int64_t first, int index, Tile& tile) {
  const int piece_units = run_piece_weights(panel.levels->coding) / kUnitWeights;
  const Unpacker<S, kLayout> weights(panel, first, 0);
  for (int unit = 0, piece = 0; unit < weights.units(); ++piece) {
    S::store(tile.scales[piece][index], weights.group_scale(unit));
    const auto to_level = -weights.zero_less_offset(unit) * 0x01010101;
    for (const int end = std::min(unit + piece_units, weights.units()); unit < end; ++unit) {
      weights.prefetch_next_span(unit);
      TILEQ_UNROLL
      for (int step = 0; step < kUnitSteps; ++step) {
        S::store_ints(tile.values[index][unit * kUnitSteps + step],
                      S::add_bytes(weights.values(unit, step), to_level));
      }
    }
  }
}

// The values stay as they are. fp16 scales become 12-bit multipliers, which is as much as the
// int32 sums have room for.
template <class S, PanelLayout kLayout>
void fold_into_multipliers(const Panel& panel, int64_t first, int index, Tile& tile) {
  constexpr float kLargestMultiplier = 4095;
  static_assert(2.0 * 32767 * kLargestMultiplier * kSplitTileScaleWeights / kSplitTileChain <
                0x1p31);
  constexpr int kChainSteps = kSplitTileChain / kStepWeights;
  for (int64_t row = 0; row < kPanelRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(panel, first, static_cast<int>(row));
    const auto scale = kLayout.has_integer_scales()
                           ? weights.scale()
                           : weights.largest_group_scale() / kLargestMultiplier;
    const auto inverse = kLayout.has_integer_scales() ? S::splat(1.0F) : ratio_or_zero<S>(1, scale);
    for (int piece = 0; piece < kSpanWeights / kSplitTileScaleWeights; ++piece) {
      S::store(&tile.scales[piece][index][row], scale);
    }
    for (int unit = 0; unit < weights.units(); ++unit) {
      if (row == 0) weights.prefetch_next_span(unit);
      TILEQ_UNROLL
      for (int step = 0; step < kUnitSteps; ++step) {
        const int place = unit * kUnitSteps + step;
        S::store_ints(&tile.values[index][place][row * kStepWeights], weights.values(unit, step));
        if (step % kChainSteps != 0) continue;
        const auto multiplier =
            S::round(weights.group_scale(weights.group_of(unit, step)) * inverse);
        S::store_ints(&tile.multipliers[index][place / kChainSteps][row],
                      S::to_multipliers(multiplier));
      }
    }
  }
}

// Levels, stretched to fill a signed byte, are multiplied by a 15-bit fraction in the top of a
// 16-bit half. The product's top byte, rounded and offset, is the value.
template <class S, PanelLayout kLayout>
void fold_into_values(const Panel& panel, int64_t first, int index, Tile& tile) {
  using Ints = typename S::Ints;
  constexpr int kStretch = std::bit_width(128U / kLayout.largest_level) - 1;
  constexpr float kLargestFraction =
      std::min(32767.0F, 32768.0F * 127 / (kLayout.largest_level << kStretch));
  const Ints top_bytes = S::splat(static_cast<int32_t>(0xFF00FF00));
  const Ints round_and_offset = S::splat(static_cast<int32_t>(0x80808080));
  const Ints to_signed =
      S::splat(static_cast<int32_t>(((-panel.levels->offset << kStretch) & 255) * 0x01010101U));

  const Unpacker<S, kLayout> weights(panel, first, 0);
  const auto largest = weights.largest_group_scale();
  const auto to_fraction = ratio_or_zero<S>(kLargestFraction, largest);
  S::store(tile.scales[0][index],
           weights.scale() * largest * (32768 / kLargestFraction / (1 << kStretch)));
  for (int unit = 0; unit < weights.units(); ++unit) {
    weights.prefetch_next_span(unit);
    Ints fraction{};
    TILEQ_UNROLL
    for (int step = 0; step < kUnitSteps; ++step) {
      if (step * kStepWeights % kLayout.group_weights == 0) {
        fraction = S::in_both_halves(
            S::round(weights.group_scale(weights.group_of(unit, step)) * to_fraction));
      }
      const Ints levels = S::add_bytes(weights.values(unit, step) << kStretch, to_signed);
      const Ints even = S::add_halves(
          S::multiply_halves(S::shift_left(levels, 8) & top_bytes, fraction), round_and_offset);
      const Ints odd =
          S::add_halves(S::multiply_halves(levels & top_bytes, fraction), round_and_offset);
      S::store_ints(tile.values[index][unit * kUnitSteps + step],
                    S::select_bits(top_bytes, S::shift_right(even, 8), odd));
    }
  }
}

}  // namespace tileq::cpu
