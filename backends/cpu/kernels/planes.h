// The slice readers for codes that name one level each. panel.h draws their planes.
#pragma once

#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/slice_reader.h"

namespace tileq::cpu {

// Takes each step from the planes on its own.
template <class S, PanelLayout kLayout>
class PlaneReader {
 public:
  using Ints = typename S::Ints;
  using Parts = SliceRows<S>;

  TILEQ_INLINE explicit PlaneReader(const Levels& levels) {
    TILEQ_UNROLL
    for (int64_t i = 0; i < kTables; ++i)
      tables_[i] = S::load_table(&levels.table[i * S::kTableBytes]) ^ kFlip<S, kLayout>;
  }

  TILEQ_INLINE Parts read(SliceRows<S> slice) const { return slice; }

  // From bit `to` of each byte up, among whatever lies beside them.
  TILEQ_INLINE static Ints low_fields(const Parts& slice, int step, int to = 0) {
    const auto [vector, bit] = plane_place(kLow, step);
    return move_bit<S>(slice.load(kLayout.low_plane_at() + int64_t{vector} * kVectorBytes), bit,
                       to);
  }

  TILEQ_INLINE Ints values(const Parts& slice, int step) const {
    if constexpr (kLayout.level_step == 2) return low_fields(slice, step, 1) & byte_mask(kLow, 1);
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
      const Ints high = slice.load(kLayout.high_plane_at() + high_vector * kVectorBytes);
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

 private:
  static constexpr int kLow = kLayout.low_bits();
  static constexpr int kHigh = kLayout.high_bits();
  static constexpr int kTables =
      kLayout.has_table ? std::max(1, (1 << kLayout.code_bits) / S::kTableBytes) : 0;
  static_assert(kHigh <= 2 && (!kLayout.has_table || kLayout.code_bits <= 6));
  static_assert(kLayout.level_step == (kLayout.code_bits == 1 ? 2 : 1));

  TILEQ_INLINE static Ints byte_mask(int bits, int lowest = 0) {
    return S::splat(static_cast<int32_t>((((1U << bits) - 1) << lowest) * 0x01010101U));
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
};

// An index has room for two steps' codes of 2 bits, or of 3 if the table has 64 entries. So they
// share the shifts that make it.
template <class S, PanelLayout kLayout>
class TwoStepReader {
 public:
  using Ints = typename S::Ints;
  using Parts = SliceParts<S, kSliceSteps / 2>;

  TILEQ_INLINE explicit TwoStepReader(const Levels& levels)
      : tables_{S::load_table(levels.two_step_tables[0].data()) ^ kFlip<S, kLayout>,
                S::load_table(levels.two_step_tables[1].data()) ^ kFlip<S, kLayout>} {}

  TILEQ_INLINE Parts read(SliceRows<S> slice) const {
    const Ints low[2] = {load_once(slice, kLayout.low_plane_at()),
                         load_once(slice, kLayout.low_plane_at() + kVectorBytes)};
    const Ints high = kLayout.high_bits() == 0 ? Ints{} : load_once(slice, kLayout.high_plane_at());
    Parts result{};
    TILEQ_UNROLL
    for (int i = 0; i < kSliceSteps / 2; ++i) {
      Ints& index = result.parts[i];
      index = move_bit<S>(low[i / 2], i % 2 * 4, 0);
      if constexpr (S::kTableBytes == 16) index &= 15 * kEachByte;
      if constexpr (kLayout.high_bits() != 0)
        index = S::select_bits(S::splat(15 * kEachByte), move_bit<S>(high, 2 * i, 4), index);
    }
    return result;
  }

  TILEQ_INLINE Ints values(const Parts& slice, int step) const {
    return S::look_up(step % 2 == 0 ? tables_[0] : tables_[1], slice.parts[step / 2]);
  }

 private:
  // GCC would load it again for each use, and most vectors lie in two cache lines.
  TILEQ_INLINE static Ints load_once(SliceRows<S> slice, int at) {
    Ints vector = slice.load(at);
    asm("" : "+" TILEQ_VECTOR_REGISTER(vector));
    return vector;
  }

  Ints tables_[2];
};

// With tables of 16, codes of 3 bits are put together two to a byte, those of steps s and s + 2. A
// look-up puts their high bits in place. Each half's top bit stays clear, so that a half can serve
// as an index whatever lies above it.
template <class S, PanelLayout kLayout>
class ThreeBitReader {
 public:
  using Ints = typename S::Ints;
  using Parts = SliceParts<S, kSliceSteps / 2>;

  TILEQ_INLINE explicit ThreeBitReader(const Levels& levels)
      : table_(S::load_table(levels.table.data()) ^ kFlip<S, kLayout>) {}

  TILEQ_INLINE Parts read(SliceRows<S> slice) const {
    Parts result{};
    TILEQ_UNROLL
    for (int i = 0; i < kSliceSteps / 2; ++i) {
      const Ints low = slice.load(kLayout.low_plane_at() + int64_t{i / 2} * kVectorBytes);
      const Ints high =
          move_bit<S>(slice.load(kLayout.high_plane_at()), i / 2 * 4, 0) & (15 * kEachByte);
      result.parts[i] = (move_bit<S>(low, i % 2 * 2, 0) & (0x33 * kEachByte)) |
                        S::look_up(S::load_table(kHighBits[i % 2].data()), high);
    }
    return result;
  }

  TILEQ_INLINE Ints values(const Parts& slice, int step) const {
    const Ints code = move_bit<S>(slice.parts[step / 4 * 2 + step % 2], step / 2 % 2 * 4, 0);
    if constexpr (!kLayout.has_table) return code & (7 * kEachByte);
    return S::look_up(table_, S::kWrapsIndex ? code : code & (7 * kEachByte));
  }

 private:
  // For even and odd steps, by the high bits of four.
  static constexpr auto kHighBits = [] {
    std::array<std::array<uint8_t, 16>, 2> tables{};
    for (int odd = 0; odd < 2; ++odd) {
      for (int i = 0; i < 16; ++i) tables[odd][i] = (i >> odd & 1) << 2 | (i >> (odd + 2) & 1) << 6;
    }
    return tables;
  }();

  Ints table_;
};

template <class S, PanelLayout kLayout>
using LevelReader =
    std::conditional_t<kLayout.code_bits == 3 && S::kTableBytes == 16, ThreeBitReader<S, kLayout>,
                       std::conditional_t<kLayout.has_table && kLayout.low_bits() == 2,
                                          TwoStepReader<S, kLayout>, PlaneReader<S, kLayout>>>;

}  // namespace tileq::cpu
