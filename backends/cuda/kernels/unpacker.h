// Turns the bytes of a coded tile into levels and scales, for any code width and kind of scale.
// L::layout() is the constant Layout.
#pragma once

#include <type_traits>

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

inline constexpr uint32_t kEachByte = 0x01010101;
inline constexpr uint32_t kEachNibble = 0x11111111;

// The group scale or minimum in the low `bits` of a word: a code, an int8 or an fp16.
TILEQ_DEVICE float field_value(int bits, uint32_t word, int first, int step = 1) {
  if (bits == 4) return static_cast<float>(static_cast<int>(word & 15) * step + first);
  return bits == 8 ? static_cast<float>(static_cast<int8_t>(word)) : half_to_float(word);
}

// The same for a scale that is a power_field.
TILEQ_DEVICE float power_value(uint32_t word) { return as_float((word & 255) << 23) * kPowerUnit; }

// The same for an e4m3_field. In the place of an fp16's exponent and fraction, it is 256 times
// less.
TILEQ_DEVICE float e4m3_value(uint32_t word) {
  return half_to_float((word & 127) << 7) * (256 * E4m3Scales::kUnit);
}

// The scales of one slice in the lane's two rows, without any row scale.
template <class L>
struct SliceScales {
  static constexpr int kGroups = L::layout().slice_groups();

  float scale[2][kGroups];
  float minimum[2][kGroups];
  // How many times to add Layout::shift. With zero points, the offset less the group's.
  uint32_t shifted[2][kGroups];

  SliceScales() = default;
  TILEQ_DEVICE SliceScales(const uint8_t* tile, int slice) {
    if constexpr (L::layout().is_grouped()) {
      read_grouped(tile, slice);
    } else {
      read_fixed(tile, slice);
    }
  }

 private:
  TILEQ_DEVICE void read_grouped(const uint8_t* tile, int slice) {
    constexpr Layout kLayout = L::layout();
    const int slot = kLayout.group_slot(lane_row(), slice, 0);
    const auto own = load<Words<2>>(tile + kLayout.group_scales_at() + 4 * slot);
    const uint32_t zeros = kLayout.has_zeros ? field<2>(tile + kLayout.minimums_at() + slot) : 0;
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      const int below_offset = kLayout.offset - static_cast<int>(zeros >> (8 * h) & 255);
      scale[h][0] = as_float(own.at[h]);
      minimum[h][0] = kLayout.has_minimums ? scale[h][0] * static_cast<float>(-below_offset) : 0;
      shifted[h][0] = kLayout.has_zeros ? below_offset : 0;
    }
  }

  TILEQ_DEVICE void read_fixed(const uint8_t* tile, int slice) {
    constexpr Layout kLayout = L::layout();
    constexpr int kBits = kLayout.scale_bits();
    const int g = lane_row();
    const int slot = kLayout.group_slot(g, slice, 0);
    const uint32_t own =
        field<kGroups * kBits / 4>(tile + kLayout.group_scales_at() + slot * kBits / 8);
    uint32_t upper = 0x3C003C00;  // Ones.
    uint32_t minimums = 0;
    uint32_t minimum_scales = 0;
    uint32_t shifts = 0;
    if constexpr (kLayout.scale_kind == ScaleKind::kHalfPerSpan) {
      upper = field<4>(tile + kLayout.scales_at() + 4 * g);
    }
    if constexpr (kLayout.has_minimums) {
      minimums = field<kGroups * kBits / 4>(tile + kLayout.minimums_at() + slot * kBits / 8);
    }
    if constexpr (kLayout.has_minimum_scales()) {
      minimum_scales = field<4>(tile + kLayout.minimum_scales_at() + 4 * g);
    }
    if constexpr (kLayout.has_shift_bits()) {
      shifts = field<2>(tile + kLayout.shifts_at() + 2 * g) >> (slice * kGroups);
    }
    TILEQ_UNROLLED
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int h = i / kGroups;
      const uint32_t bits = own >> (kBits * i);
      float value = field_value(kBits, kLayout.has_shifts_in_scales ? bits | 1 : bits,
                                kLayout.first_scale, kLayout.scale_step);
      if constexpr (kLayout.unit != 1) value *= kLayout.unit;
      if constexpr (kLayout.has_power_scales()) value = power_value(bits);
      if constexpr (kLayout.has_e4m3_scales()) value = e4m3_value(bits);
      if (kLayout.scale_kind == ScaleKind::kHalfPerSpan) value *= half_to_float(upper >> (16 * h));
      scale[h][i % kGroups] = value;
      value = kLayout.has_minimums ? field_value(kBits, minimums >> (kBits * i), 0) : 0;
      if (kLayout.has_minimum_scales()) value *= half_to_float(minimum_scales >> (16 * h));
      minimum[h][i % kGroups] = value;
      shifted[h][i % kGroups] =
          (kLayout.has_shifts_in_scales ? bits : shifts >> (8 * h + i % kGroups)) & 1;
    }
  }

  template <int kBytes>
  static TILEQ_DEVICE uint32_t field(const uint8_t* from) {
    static_assert(kBytes == 1 || kBytes == 2 || kBytes == 4);
    if constexpr (kBytes == 1) return load<uint8_t>(from);
    return load<std::conditional_t<kBytes == 2, uint16_t, uint32_t>>(from);
  }
};

// A level is an unsigned byte here, with Layout::offset added. A quad is four of them.
template <class L>
class Unpacker {
 public:
  TILEQ_DEVICE explicit Unpacker(const MatrixView& matrix) : matrix_(matrix) {}

  // The two quads of octet t of a slice.
  TILEQ_DEVICE Words<2> octet(const uint8_t* tile, int row, int slice, int t) const {
    constexpr Layout kLayout = L::layout();
    const uint32_t low = load<uint32_t>(tile + kLayout.low_at(row, slice) + t % kLow * 4);
    uint32_t high = 0;
    if constexpr (kHigh > 0) {
      high =
          load<uint32_t>(tile + kLayout.high_at(row, slice) + t % kHigh * 4) >> (t / kHigh * kHigh);
    }
    return levels<0>(low >> (t / kLow * kLow), high);
  }

  // All eight quads of a slice, in the order of their columns. The table starts at word kTable.
  template <int kTable = 0>
  TILEQ_DEVICE void whole_slice(const uint8_t* tile, int row, int slice,
                                uint32_t (&quads)[8]) const {
    constexpr Layout kLayout = L::layout();
    constexpr int kHighWords = kHigh > 0 ? kHigh : 1;
    const auto low = load<Words<kLow>>(tile + kLayout.low_at(row, slice));
    Words<kHighWords> high{};
    if constexpr (kHigh > 0) high = load<Words<kHigh>>(tile + kLayout.high_at(row, slice));
    TILEQ_UNROLLED
    for (int t = 0; t < 4; ++t) {
      const Words<2> pair =
          levels<kTable>(low.at[t % kLow] >> (t / kLow * kLow),
                         high.at[t % kHighWords] >> (t / kHighWords * kHighWords));
      quads[t] = pair.at[0];
      quads[t + 4] = pair.at[1];
    }
  }

  // Signed bytes of level + shift. Those fit a byte, so nothing carries.
  static TILEQ_DEVICE uint32_t to_signed(uint32_t quad, uint32_t shifted) {
    constexpr Layout kLayout = L::layout();
    if (kLayout.offset == 0 && kLayout.shift == 0) return quad;
    return (quad + (128 - kLayout.offset) * kEachByte + shifted * (kLayout.shift * kEachByte)) ^
           (128 * kEachByte);
  }

  // The lane's slice of its two rows, as such bytes.
  TILEQ_DEVICE void signed_slices(const uint8_t* tile, const SliceScales<L>& scales,
                                  uint32_t (&quads)[2][8]) const {
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      whole_slice(tile, lane_row() + 8 * h, lane_column(), quads[h]);
      TILEQ_UNROLLED
      for (int q = 0; q < 8; ++q) {
        quads[h][q] = to_signed(quads[h][q], scales.shifted[h][q * SliceScales<L>::kGroups / 8]);
      }
    }
  }

 private:
  static constexpr int kLow = L::layout().low_bits();
  static constexpr int kHigh = L::layout().high_bits();
  static constexpr int kBits = kLow + kHigh;
  static_assert(L::layout().tile_bytes() % 16 == 0);
  static_assert(!L::layout().has_table || 1 << kBits <= sizeof(MatrixView::table));

  // Each nibble of `low` and `high` starts with one code's field.
  template <int kTable>
  TILEQ_DEVICE Words<2> levels(uint32_t low, uint32_t high) const {
    if constexpr (kLow == 2) {
      low = (low & 3 * kEachNibble) | (high & ((1 << kHigh) - 1) * kEachNibble) << 2;
    }
    if constexpr (L::layout().has_selectors()) {
      const uint32_t within = low & 7 * kEachNibble;
      const uint32_t by_bit_3 = (low >> 1 & 4 * kEachNibble) | 0x32103210;
      const uint32_t by_bit_4 = (high << 2 & 4 * kEachNibble) | 0x32103210;
      return {{select<kTable>(within, by_bit_3, by_bit_4),
               select<kTable>(within >> 16, by_bit_3 >> 16, by_bit_4 >> 16)}};
    } else {
      constexpr uint32_t kUpper = kBits > 4 ? ((1 << kBits) - 16) * kEachByte : 0;
      return {{look_up((low & 15 * kEachByte) | (high << 4 & kUpper)),
               look_up((low >> 4 & 15 * kEachByte) | (high & kUpper))}};
    }
  }

  // A permute searches eight entries. Each further bit chooses between two such results.
  template <int kTable>
  TILEQ_DEVICE uint32_t select(uint32_t within, uint32_t by_bit_3, uint32_t by_bit_4) const {
    const uint32_t* table = matrix_.table + kTable;
    const uint32_t first = permute(table[0], table[1], within);
    if constexpr (kBits <= 3) return first;
    const uint32_t lower = permute(first, permute(table[2], table[3], within), by_bit_3);
    if constexpr (kBits == 4) return lower;
    const uint32_t upper =
        permute(permute(table[4], table[5], within), permute(table[6], table[7], within), by_bit_3);
    return permute(lower, upper, by_bit_4);
  }

  // 64 entries would take 15 permutes. In shared memory they span 16 banks, and never conflict.
  static TILEQ_DEVICE uint32_t look_up(uint32_t codes) {
    if constexpr (!L::layout().has_table) return codes;
    uint32_t quad = 0;
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      quad += uint32_t{load<uint8_t>(shared_memory() + permute(codes, 0, 0x4440 + i))} << (8 * i);
    }
    return quad;
  }

  const MatrixView& matrix_;
};

// A tile, as the tensor-core kernels see it. Lane 4g + t owns slice t of the rows g + 8h.
template <class L>
struct Tile {
  Unpacker<L> unpacker;
  const uint8_t* bytes;

  TILEQ_DEVICE Tile(const MatrixView& matrix, const uint8_t* start)
      : unpacker(matrix), bytes(start) {}

  // The largest level, as a fraction of int8's range.
  static TILEQ_DEVICE float reach() { return L::layout().largest_level / 127.0F; }
  TILEQ_DEVICE SliceScales<L> own_scales() const { return {bytes, lane_column()}; }
  template <int kTable = 0>
  TILEQ_DEVICE void own_slice(int h, uint32_t (&quads)[8]) const {
    unpacker.template whole_slice<kTable>(bytes, lane_row() + 8 * h, lane_column(), quads);
  }
  TILEQ_DEVICE void signed_slices(const SliceScales<L>& scales, uint32_t (&quads)[2][8]) const {
    unpacker.signed_slices(bytes, scales, quads);
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
