#pragma once

#include "backends/cpu/kernels/codewords.h"
#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

inline constexpr auto kTopBits = static_cast<int32_t>(0x80808080);

// Reads one vector's worth of a block's rows, from `row` on, in the span that starts at column
// `first`. With its reader of codewords, it is the only vector code that knows where things lie in
// a panel.
template <class S, PanelLayout kLayout>
class Unpacker {
 public:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  static_assert(kLayout.group_weights == kSliceWeights ||
                (kLayout.group_weights == 16 && kLayout.has_integer_scales()));
  static_assert(!kLayout.has_minimums || kLayout.scale_kind != ScaleKind::kFloatPerRow);
  static_assert(kLayout.has_codewords() || kLayout.high_bits() <= 2);
  static_assert(!kLayout.has_table || kLayout.code_bits <= 6);
  static_assert(!kLayout.has_book || kLayout.code_bits <= BookTables::kMostCodeBits);

  // A slice, with the work done that its steps share.
  struct Slice {
    int index;
    typename CodewordReader<S, kLayout>::Parts codewords;
  };

  // Where both operands of a dot product are signed, wide values lose 128 by this.
  static constexpr int32_t kFlip = S::kSignedDots && kLayout.has_wide_values() ? kTopBits : 0;

  TILEQ_INLINE Unpacker(const Block& block, int64_t first, int row)
      : shift_(S::splat(block.levels->shift * kEachByte)),
        reader_(*block.levels),
        levels_(*block.levels),
        slices_(kLayout.has_whole_spans() ? kSpanSlices
                                          : span_weights(block.columns, first) / kSliceWeights),
        row_scales_(reinterpret_cast<const float*>(block.bytes) + row),
        panel_(block.bytes + kLayout.panel_at(row, first, block.row_panel_bytes, groups_bytes())),
        row_(S::kLanes == kPanelRows ? 0 : row % kPanelRows) {
    TILEQ_UNROLL
    for (int64_t i = 0; i < kTables; ++i) {
      tables_[i] = S::load_table(&levels_.table[i * S::kTableBytes]) ^ kFlip;
    }
  }

  TILEQ_INLINE int slices() const { return slices_; }
  TILEQ_INLINE static int group_of(int slice, int step) {
    return slice * (kSliceWeights / kLayout.group_weights) +
           step * kStepWeights / kLayout.group_weights;
  }

  // The scale above the groups' scales.
  TILEQ_INLINE Floats scale() const { return with_unit(upper_scale()); }
  TILEQ_INLINE Floats group_scale(int group) const {
    if (kLayout.has_float_groups())
      return float_group_scale(panel_ + levels_.float_groups.at(group));
    if (kLayout.has_power_scales())
      return S::from_bits((group_field(kLayout.scales_at(), group) & 255) << 23);
    if (!kLayout.has_integer_scales()) return halves(slice_bytes(group));
    return S::to_floats(integer_scale(group));
  }
  TILEQ_INLINE Ints integer_scale(int group) const {
    if (kLayout.has_shifts_in_scales) return group_field(kLayout.scales_at(), group) | 1;
    const Ints field = group_field(kLayout.scales_at(), group);
    return kLayout.has_nibble_scales() ? field * kLayout.nibble_step + levels_.first_scale : field;
  }
  TILEQ_INLINE Floats largest_group_scale() const {
    Floats largest{};
    for (int g = 0; g < group_of(slices_, 0); ++g)
      largest = S::max(largest, S::abs(group_scale(g)));
    return largest;
  }
  // An integer group scale, as S::widen takes it.
  TILEQ_INLINE Ints multiplier(int group) const {
    if (kLayout.has_nibble_scales() || kLayout.has_shifts_in_scales)
      return S::in_both_halves(integer_scale(group));
    return S::load_multipliers(group_bytes(kLayout.scales_at(), group));
  }
  // What a zero point takes off a value, beyond Levels::offset.
  TILEQ_INLINE Ints zero_less_offset(int group) const {
    if (!has_zeros()) return Ints{};
    const uint8_t* zeros =
        panel_ + levels_.float_groups.at(group) + levels_.float_groups.zeros_at + row_;
    return (S::load_signed_bytes(zeros) & 255) - levels_.offset;
  }
  // Zero points count as minimums.
  TILEQ_INLINE bool has_minimums() const { return kLayout.has_minimums || has_zeros(); }
  TILEQ_INLINE int group_slices() const {
    return kLayout.has_float_groups() ? 1 << levels_.float_groups.slice_bits : 1;
  }
  TILEQ_INLINE Floats minimum(int group) const {
    if (kLayout.has_float_groups())
      return group_scale(group) * S::to_floats(zero_less_offset(group));
    if (!kLayout.has_integer_scales()) return halves(slice_bytes(group) + kHalvesBytes);
    return halves(panel_ + kLayout.minimum_scale_at()) *
           S::to_floats(group_field(kLayout.minimums_at(), group));
  }

  TILEQ_INLINE Slice read(int slice) const {
    return {slice, reader_.read({slice_bytes(slice), row_})};
  }
  // Four weights of each row, as (level + shift + offset) ^ kFlip. `step` should be a constant.
  TILEQ_INLINE Ints values(const Slice& slice, int step) const {
    if (!kLayout.has_shifts()) return unshifted(slice, step);
    return S::add_bytes(unshifted(slice, step), shifts(slice.index, step));
  }
  // The two terms of that.
  TILEQ_INLINE Ints unshifted(const Slice& slice, int step) const {
    if constexpr (kLayout.has_codewords()) {
      return reader_.values(slice.codewords, step) ^ kFlip;
    } else {
      return look_up(slice_bytes(slice.index) + row_ * kStepWeights, step) ^
             (kLayout.has_table ? 0 : kFlip);
    }
  }
  TILEQ_INLINE Ints shifts(int slice, int step) const {
    if constexpr (kLayout.has_shifts_in_scales) {
      return -(group_field(kLayout.scales_at(), group_of(slice, step)) & 1) & shift_;
    } else if constexpr (kLayout.has_shifts()) {
      const int64_t index = int64_t{slice} * (kSliceWeights / kLayout.shift_weights) +
                            step * kStepWeights / kLayout.shift_weights;
      return S::where_bits(panel_ + kLayout.shifts_at() + 2 * index, row_, shift_);
    }
    return Ints{};
  }

  // The four weights of a step, as decode_row has them.
  TILEQ_INLINE void decode(const Slice& slice, int step, Floats (&out)[kStepWeights]) const {
    const int group = group_of(slice.index, step);
    if constexpr (kLayout.has_real_levels()) {
      static_assert(kLow == 4 && kHigh == 0);
      const Ints codes = low_fields(slice_bytes(slice.index) + row_ * kStepWeights, step);
      const Floats factor = group_scale(group);
      TILEQ_UNROLL
      for (int j = 0; j < kStepWeights; ++j) {
        out[j] = factor * S::look_up_floats(levels_.exact, codes >> (8 * j));
      }
    } else {
      const Ints bytes = values(slice, step) ^ kFlip;
      const Ints zero = zero_less_offset(group) + levels_.offset;
      const Floats factor = upper_scale() * with_unit(group_scale(group));
      TILEQ_UNROLL
      for (int j = 0; j < kStepWeights; ++j) {
        out[j] = factor * S::to_floats(((bytes >> (8 * j)) & 255) - zero);
        if (kLayout.has_minimums) out[j] -= minimum(group);
      }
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
  TILEQ_INLINE Floats upper_scale() const {
    if (kLayout.has_real_levels()) return S::splat(1 / levels_.table_scale);
    if (kLayout.has_power_scales()) return S::splat(kPowerUnit);
    if (kLayout.scale_kind == ScaleKind::kFloatPerRow) return S::load(row_scales_);
    return kLayout.scale_kind == ScaleKind::kHalfPerSpan ? halves(panel_) : S::splat(1.0F);
  }
  TILEQ_INLINE Floats with_unit(Floats scale) const {
    return kLayout.has_unit ? scale * levels_.unit : scale;
  }
  TILEQ_INLINE int groups_bytes() const {
    return kLayout.has_float_groups() ? levels_.float_groups.bytes : 0;
  }
  TILEQ_INLINE bool has_zeros() const {
    return kLayout.has_uniform_groups() && levels_.float_groups.has_zeros;
  }
  TILEQ_INLINE Floats float_group_scale(const uint8_t* float_group) const {
    const Element type = levels_.float_groups.scale_type;
    if (type == Element::kFloat16) return halves(float_group);
    return type == Element::kFloat32 ? S::load(reinterpret_cast<const float*>(float_group) + row_)
                                     : S::load(reinterpret_cast<const Bfloat*>(float_group) + row_);
  }
  TILEQ_INLINE const uint8_t* slice_bytes(int64_t slice) const {
    return panel_ + groups_bytes() + kLayout.slices_at() + slice * kLayout.slice_bytes();
  }
  TILEQ_INLINE const uint8_t* group_bytes(int at, int64_t group) const {
    return panel_ + at + group * kPanelRows + row_;
  }
  TILEQ_INLINE Ints group_field(int at, int group) const {
    if (!kLayout.has_nibble_scales()) return S::load_signed_bytes(group_bytes(at, group));
    return S::load_signed_bytes(group_bytes(at, group >> 1)) >> (4 * (group & 1)) & 15;
  }

  // At the bottom of each byte, under whatever lies above them.
  TILEQ_INLINE static Ints low_fields(const uint8_t* slice, int step) {
    const int64_t vector = step * kLow / 8;
    return move_bit<S>(S::load_ints(slice + kLayout.low_plane_at() + vector * kVectorBytes),
                       step * kLow % 8, 0);
  }

  TILEQ_INLINE Ints look_up(const uint8_t* slice, int step) const {
    const Ints low = low_fields(slice, step);
    if constexpr (kHigh == 0) {
      // A table of 64 repeats itself, so it ignores the bits above the code.
      if constexpr (kLayout.has_table) {
        return S::look_up(tables_[0], S::kTableBytes == 64 ? low : low & byte_mask(kLow));
      }
      return low & byte_mask(kLow);
    } else {
      const int64_t high_vector = step * kHigh / 8;
      const int high_bit = step * kHigh % 8;
      const Ints high = S::load_ints(slice + kLayout.high_plane_at() + high_vector * kVectorBytes);
      if constexpr (kTables > 1) {
        return look_up_in_parts(low & byte_mask(kLow), high, high_bit);
      } else if constexpr (S::kTableBytes == 64) {
        return S::look_up(tables_[0],
                          S::select_bits(byte_mask(kLow), move_bit<S>(high, high_bit, kLow), low));
      } else {
        const Ints code =
            (low & byte_mask(kLow)) | (move_bit<S>(high, high_bit, kLow) & byte_mask(kHigh, kLow));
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
  CodewordReader<S, kLayout> reader_;
  const Levels& levels_;
  int slices_;
  const float* row_scales_;
  const uint8_t* panel_;
  int64_t row_;  // Within the panel.
};

template <class S, PanelLayout kLayout>
void unpack_to_floats(const Block& block, int64_t first, float* out) {
  for (int row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    float* column = out + row;
    for (int slice = 0; slice < weights.slices(); ++slice) {
      const auto codes = weights.read(slice);
      TILEQ_UNROLL
      for (int step = 0; step < kSliceSteps; ++step) {
        typename S::Floats four[kStepWeights];
        weights.decode(codes, step, four);
        TILEQ_UNROLL
        for (int j = 0; j < kStepWeights; ++j, column += kBlockRows) S::store(column, four[j]);
      }
    }
  }
}

template <class S, PanelLayout kLayout>
void unpack_step_to_floats(const Block& block, int64_t first, int step, float* out) {
  float* columns = out + int64_t{step} * kStepWeights * kBlockRows;
  for (int64_t row = 0; row < kBlockRows; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, static_cast<int>(row));
    typename S::Floats four[kStepWeights];
    weights.decode(weights.read(step / kSliceSteps), step & (kSliceSteps - 1), four);
    TILEQ_UNROLL
    for (int64_t j = 0; j < kStepWeights; ++j) S::store(columns + j * kBlockRows + row, four[j]);
  }
}

}  // namespace tileq::cpu
