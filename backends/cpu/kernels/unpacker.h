#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// Reads one vector's worth of a panel's rows, from `row` on, in the span that starts at column
// `first`. It is the only vector code that knows where things lie in a panel.
template <class S, PanelLayout kLayout>
class Unpacker {
 public:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  static_assert(kLayout.group_weights == kUnitWeights ||
                (kLayout.group_weights == 16 && kLayout.has_integer_scales()));
  static_assert(!kLayout.has_minimums || (kLayout.group_weights == kUnitWeights &&
                                          kLayout.scale_kind == ScaleKind::kHalfPerSpan));
  static_assert(kLayout.high_bits() <= 2 && (!kLayout.has_table || kLayout.code_bits <= 6));

  TILEQ_INLINE Unpacker(const Panel& panel, int64_t first, int row)
      : shift_(S::splat(panel.levels->coding.shift * 0x01010101)),
        panel_(panel.bytes),
        span_(panel.bytes + kLayout.span_at(first)),
        row_(row),
        units_(kLayout.has_integer_scales() ? kSpanUnits
                                            : span_weights(panel.columns, first) / kUnitWeights) {
    TILEQ_UNROLL
    for (int64_t i = 0; i < kTables; ++i) {
      tables_[i] = S::load_table(&panel.levels->table[i * S::kTableBytes]);
    }
  }

  TILEQ_INLINE int units() const { return units_; }
  TILEQ_INLINE static int group_of(int unit, int step) {
    return unit * (kUnitWeights / kLayout.group_weights) +
           step * kStepWeights / kLayout.group_weights;
  }

  // The scale above the groups' scales.
  TILEQ_INLINE Floats scale() const {
    if (kLayout.scale_kind == ScaleKind::kFloatPerRow) {
      return S::load(reinterpret_cast<const float*>(panel_) + row_);
    }
    return kLayout.scale_kind == ScaleKind::kHalfPerSpan ? halves(span_) : S::splat(1.0F);
  }
  TILEQ_INLINE Floats group_scale(int group) const {
    if (!kLayout.has_integer_scales()) return halves(unit_bytes(group));
    return S::to_floats(S::load_signed_bytes(group_bytes(kLayout.scales_at(), group)));
  }
  TILEQ_INLINE Floats largest_group_scale() const {
    Floats largest{};
    for (int g = 0; g < group_of(units_, 0); ++g) largest = S::max(largest, S::abs(group_scale(g)));
    return largest;
  }
  // An integer group scale, as S::widen takes it.
  TILEQ_INLINE Ints multiplier(int group) const {
    return S::load_multipliers(group_bytes(kLayout.scales_at(), group));
  }
  TILEQ_INLINE Floats minimum(int group) const {
    return halves(span_ + kLayout.minimum_scale_at()) *
           S::to_floats(S::load_signed_bytes(group_bytes(kLayout.minimums_at(), group)));
  }

  // Four weights of each row, as level + shift + offset. `step` should be a constant.
  TILEQ_INLINE Ints values(int unit, int step) const {
    const Ints levels = unshifted(unit_bytes(unit) + row_ * kStepWeights, step);
    if (!kLayout.has_shifts) return levels;
    const uint8_t* bits =
        span_ + kLayout.shifts_at() + int64_t{2} * group_of(unit, step) + row_ / 8;
    return S::add_bytes(levels, S::where_bits(bits, shift_));
  }

  // Asks for the bytes that lie `distance` beyond this unit's share of the span.
  TILEQ_INLINE void prefetch(int64_t unit, int distance) const {
    constexpr int kShare = ceil_div(kLayout.span_bytes(), kSpanUnits);
    TILEQ_UNROLL
    for (int line = 0; line < kShare; line += 64) {
      __builtin_prefetch(span_ + distance + unit * kShare + line);
    }
  }

 private:
  static constexpr int kLow = kLayout.low_bits();
  static constexpr int kHigh = kLayout.high_bits();
  static constexpr int kTables =
      kLayout.has_table ? std::max(1, (1 << kLayout.code_bits) / S::kTableBytes) : 0;

  TILEQ_INLINE static Ints byte_mask(int bits, int lowest = 0) {
    return S::splat(static_cast<int32_t>((((1U << bits) - 1) << lowest) * 0x01010101U));
  }
  TILEQ_INLINE Floats halves(const uint8_t* bytes) const {
    return S::load(reinterpret_cast<const Half*>(bytes) + row_);
  }
  TILEQ_INLINE const uint8_t* unit_bytes(int64_t unit) const {
    return span_ + kLayout.units_at() + unit * kLayout.unit_bytes();
  }
  TILEQ_INLINE const uint8_t* group_bytes(int at, int64_t group) const {
    return span_ + at + group * kPanelRows + row_;
  }

  TILEQ_INLINE static Ints move_bit(Ints bits, int from, int to) {
    if (from == to) return bits;
    return from > to ? S::shift_right(bits, from - to) : S::shift_left(bits, to - from);
  }

  TILEQ_INLINE Ints unshifted(const uint8_t* unit, int step) const {
    const int64_t low_vector = step * kLow / 8;
    const Ints low =
        move_bit(S::load_ints(unit + kLayout.low_plane_at() + low_vector * kVectorBytes),
                 step * kLow % 8, 0);
    if constexpr (kHigh == 0) {
      // A table of 64 repeats itself, so it ignores the bits above the code.
      if constexpr (kLayout.has_table) {
        return S::look_up(tables_[0], S::kTableBytes == 64 ? low : low & byte_mask(kLow));
      }
      return low & byte_mask(kLow);
    } else {
      const int64_t high_vector = step * kHigh / 8;
      const int high_bit = step * kHigh % 8;
      const Ints high = S::load_ints(unit + kLayout.high_plane_at() + high_vector * kVectorBytes);
      if constexpr (kTables > 1) {
        return look_up_in_parts(low & byte_mask(kLow), high, high_bit);
      } else if constexpr (S::kTableBytes == 64) {
        return S::look_up(tables_[0],
                          S::select_bits(byte_mask(kLow), move_bit(high, high_bit, kLow), low));
      } else {
        const Ints code =
            (low & byte_mask(kLow)) | (move_bit(high, high_bit, kLow) & byte_mask(kHigh, kLow));
        if constexpr (kLayout.has_table) return S::look_up(tables_[0], code);
        return code;
      }
    }
  }

  // With tables of 16: looks the low bits up in each, and lets the high bits choose.
  TILEQ_INLINE Ints look_up_in_parts(Ints low, Ints high, int high_bit) const {
    const Ints lower =
        S::select_bytes(high, high_bit, S::look_up(tables_[0], low), S::look_up(tables_[1], low));
    if constexpr (kTables == 4) {
      const Ints upper =
          S::select_bytes(high, high_bit, S::look_up(tables_[2], low), S::look_up(tables_[3], low));
      return S::select_bytes(high, high_bit + 1, lower, upper);
    }
    return lower;
  }

  Ints tables_[std::max(kTables, 1)];
  Ints shift_;
  const uint8_t* panel_;
  const uint8_t* span_;
  int64_t row_;
  int units_;
};

template <class S, PanelLayout kLayout>
void unpack_to_floats(const Panel& panel, int64_t first, float* out) {
  const int offset = panel.levels->offset;
  for (int row = 0; row < kPanelRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(panel, first, row);
    float* column = out + row;
    for (int unit = 0; unit < weights.units(); ++unit) {
      TILEQ_UNROLL
      for (int step = 0; step < kUnitSteps; ++step) {
        const int group = weights.group_of(unit, step);
        const auto scale = weights.scale() * weights.group_scale(group);
        const auto values = weights.values(unit, step);
        TILEQ_UNROLL
        for (int j = 0; j < kStepWeights; ++j, column += kBlockRows) {
          const auto weight = scale * S::to_floats(((values >> (8 * j)) & 255) - offset);
          S::store(column, kLayout.has_minimums ? weight - weights.minimum(group) : weight);
        }
      }
    }
  }
}

}  // namespace tileq::cpu
