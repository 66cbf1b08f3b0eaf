#pragma once

#include "backends/cpu/kernels/codewords.h"
#include "backends/cpu/kernels/planes.h"
#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S, PanelLayout kLayout>
using SliceReader = std::conditional_t<kLayout.has_codewords(), CodewordReader<S, kLayout>,
                                       LevelReader<S, kLayout>>;

// Reads one vector's worth of a block's rows, from `row` on, in the span that starts at column
// `first`. With the slice readers, it is the only vector code that knows where things lie in
// a panel.
template <class S, PanelLayout kLayout>
class Unpacker {
 public:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  static_assert(kLayout.group_weights == kSliceWeights ||
                (kLayout.group_weights == 16 &&
                 (kLayout.has_integer_scales() || kLayout.has_e4m3_scales())));
  static_assert(!kLayout.has_minimums || kLayout.scale_kind != ScaleKind::kFloatPerRow);

  // A slice, with the work done that its steps share.
  struct Slice {
    int index;
    typename SliceReader<S, kLayout>::Parts parts;
  };

  TILEQ_INLINE Unpacker(const Block& block, int64_t first, int row)
      : shift_(S::splat(block.levels->shift * kEachByte)),
        reader_(*block.levels),
        levels_(*block.levels),
        slices_(kLayout.has_whole_spans() ? kSpanSlices
                                          : span_weights(block.columns, first) / kSliceWeights),
        stride_(block.stride),
        row_panel_(block.row_panel(row)),
        panel_(row_panel_ + kLayout.panel_at(first, groups_bytes())),
        row_(S::kLanes == kPanelRows ? 0 : row & (kPanelRows - 1)) {}

  // For the rows that are that many further on: whole panels, or within this one.
  TILEQ_INLINE Unpacker later(int rows) const {
    Unpacker result = *this;
    result.row_panel_ += rows / kPanelRows * stride_;
    result.panel_ += rows / kPanelRows * stride_;
    result.row_ += rows % kPanelRows;
    return result;
  }

  TILEQ_INLINE int slices() const { return slices_; }
  TILEQ_INLINE static int group_of(int slice, int step) {
    return slice * (kSliceWeights / kLayout.group_weights) |
           step * kStepWeights / kLayout.group_weights;
  }

  // The scale above the groups' scales.
  TILEQ_INLINE Floats scale() const { return with_unit(upper_scale()); }
  TILEQ_INLINE Floats group_scale(int group) const {
    if (kLayout.has_float_groups())
      return float_group_scale(panel_ + levels_.float_groups.at(group));
    if (kLayout.has_power_scales())
      return S::from_bits((group_field(kLayout.scales_at(), group) & 255) << 23);
    if (kLayout.has_e4m3_scales()) return e4m3_scale(group_field(kLayout.scales_at(), group));
    if (!kLayout.has_integer_scales()) return halves(slice_bytes(group));
    if (kLayout.has_nibble_scales() && S::kLanes == 16)
      return S::look_up_floats(levels_.nibble_scales.data(), nibbles(kLayout.scales_at(), group));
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
    if (kLayout.has_nibble_scales()) {
      const Ints both = S::load_multipliers(group_bytes(kLayout.scales_at(), group >> 1));
      const Ints codes = S::shift_right(both, 4 * (group & 1)) & 0x000F000F;
      return S::add_halves(codes * kLayout.nibble_step,
                           S::in_both_halves(S::splat(levels_.first_scale)));
    }
    const Ints fields = S::load_multipliers(group_bytes(kLayout.scales_at(), group));
    return kLayout.has_shifts_in_scales ? fields | 0x00010001 : fields;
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
  TILEQ_INLINE Floats minimum(int group) const { return minimum_scale() * group_minimum(group); }
  // The two factors of that.
  TILEQ_INLINE Floats minimum_scale() const {
    return kLayout.has_integer_scales() ? halves(panel_ + kLayout.minimum_scale_at())
                                        : S::splat(1.0F);
  }
  TILEQ_INLINE Floats group_minimum(int group) const {
    if (kLayout.has_float_groups())
      return group_scale(group) * S::to_floats(zero_less_offset(group));
    if (!kLayout.has_integer_scales()) return halves(slice_bytes(group) + kHalvesBytes);
    return S::to_floats(group_field(kLayout.minimums_at(), group));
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
    return reader_.values(slice.parts, step) ^ (kLayout.has_table ? 0 : kFlip<S, kLayout>);
  }
  TILEQ_INLINE Ints shifts(int slice, int step) const { return where_shifted(slice, step, shift_); }
  // In each row, `shifted` if that step is, and else `plain`.
  TILEQ_INLINE Ints by_shift(int slice, int step, Ints plain, Ints shifted) const {
    if constexpr (!kLayout.has_shifts_in_scales) {
      return S::select_lanes(shift_bits(slice, step), row_, plain, shifted);
    } else {
      const int group = group_of(slice, step);
      Ints field = group_field(kLayout.scales_at(), group);
      // This is loaded for the multiplier anyway.
      if constexpr (S::kSplitSums)
        field = S::load_multipliers(group_bytes(kLayout.scales_at(), group));
      return S::select_by_sign(S::shift_left(field, 31), plain, shifted);
    }
  }

  // The four weights of a step, as decode_row has them.
  TILEQ_INLINE void decode(const Slice& slice, int step, Floats (&out)[kStepWeights]) const {
    const int group = group_of(slice.index, step);
    if constexpr (kLayout.has_real_levels()) {
      static_assert(kLayout.code_bits == 4);
      const Ints codes = reader_.low_fields(slice.parts, step);
      const Floats factor = group_scale(group);
      TILEQ_UNROLL
      for (int j = 0; j < kStepWeights; ++j) {
        out[j] = factor * S::look_up_floats(levels_.exact, codes >> (8 * j));
      }
    } else {
      const Ints bytes = values(slice, step) ^ kFlip<S, kLayout>;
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
  TILEQ_INLINE Floats halves(const uint8_t* bytes) const {
    return S::load(reinterpret_cast<const Half*>(bytes) + row_);
  }
  // The fields become a normal float's, since subnormal floats are slow. For an exponent of 0 that
  // adds a leading one, which the lesser term takes off again.
  TILEQ_INLINE static Floats e4m3_scale(Ints fields) {
    constexpr float kLeastNormal = 0x1p-6F * E4m3Scales::kUnit;
    const Floats normal = S::from_bits((fields << 20) + std::bit_cast<int32_t>(kLeastNormal / 2));
    return S::min(normal, S::fma(normal, S::splat(2.0F), S::splat(-kLeastNormal)));
  }
  TILEQ_INLINE Floats upper_scale() const {
    if (kLayout.has_real_levels()) return S::splat(1 / levels_.table_scale);
    if (kLayout.has_power_scales()) return S::splat(kPowerUnit);
    if (kLayout.scale_kind == ScaleKind::kFloatPerRow)
      return S::load(reinterpret_cast<const float*>(row_panel_) + row_);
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
    return nibbles(at, group) & 15;
  }
  // Under whatever lies above them.
  TILEQ_INLINE Ints nibbles(int at, int group) const {
    return S::load_signed_bytes(group_bytes(at, group >> 1)) >> (4 * (group & 1));
  }

  TILEQ_INLINE const uint8_t* shift_bits(int slice, int step) const {
    const int64_t index = int64_t{slice} * (kSliceWeights / kLayout.shift_weights) +
                          step * kStepWeights / kLayout.shift_weights;
    return panel_ + kLayout.shifts_at() + 2 * index;
  }
  TILEQ_INLINE Ints where_shifted(int slice, int step, Ints value) const {
    if constexpr (kLayout.has_shifts_in_scales) {
      return -(group_field(kLayout.scales_at(), group_of(slice, step)) & 1) & value;
    } else if constexpr (kLayout.has_shifts()) {
      return S::where_bits(shift_bits(slice, step), row_, value);
    }
    return Ints{};
  }

  Ints shift_;
  SliceReader<S, kLayout> reader_;
  const Levels& levels_;
  int slices_;
  int64_t stride_;
  const uint8_t* row_panel_;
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
  for (int64_t row = block.first_row; row < block.end_row; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, static_cast<int>(row));
    typename S::Floats four[kStepWeights];
    weights.decode(weights.read(step / kSliceSteps), step & (kSliceSteps - 1), four);
    TILEQ_UNROLL
    for (int64_t j = 0; j < kStepWeights; ++j) S::store(columns + j * kBlockRows + row, four[j]);
  }
}

}  // namespace tileq::cpu
