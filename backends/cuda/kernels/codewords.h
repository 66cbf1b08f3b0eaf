// Turns the codewords of a tile into levels. Each lane takes the whole of one slice of its two
// rows.
//
// A codebook lies at the start of shared memory. A warp's 32 look-ups meet in three or four to a
// bank there, whereas the first-level cache would serve them a line at a time.
#pragma once

#include "backends/cuda/kernels/layouts.h"
#include "backends/cuda/kernels/unpacker.h"

namespace tileq::cuda::TILEQ_TARGET {

// The quads that it makes are of level + kOffset, with any sign and shift. kOffset is 0 or 128.
template <class L, uint32_t kOffset>
class Codewords {
 public:
  static TILEQ_DEVICE void unpack(const uint8_t* tile, const SliceScales<L>& scales,
                                  uint32_t (&quads)[2][8]) {
    constexpr Layout kLayout = L::layout();
    Quartet codes[kQuartets] = {};
    read_planes<0>(tile, codes);
    Words<2> signs{};
    if constexpr (kLayout.has_signs) {
      signs = load<Words<2>>(tile + kLayout.signs_at() + 8 * lane_index());
    }
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      const Quartet* own = codes + h * kQuartets / 2;
      if constexpr (kLayout.has_octet_book()) {
        select_letters(*own, signs.at[h], scales.shifted[h], quads[h]);
      } else {
        TILEQ_UNROLLED
        for (int q = 0; q < 8; ++q) quads[h][q] = quad(own, q, signs.at[h]);
      }
    }
  }

 private:
  static constexpr int kQuartets = 2 * L::layout().slice_codes() / 4;
  static constexpr int kGroups = L::layout().slice_groups();
  static constexpr uint32_t kFrom128 = (128 - kOffset) * kEachByte;
  static_assert(L::layout().tile_bytes() % 16 == 0);
  static_assert(L::layout().index_bits() >= 8 &&
                L::layout().index_bits() <= (L::layout().is_trellis ? 16 : 11));
  static_assert(L::layout().shift == 0 || (L::layout().has_octet_book() && !L::layout().has_signs));

  // A byte of each of four codes.
  struct Quartet {
    uint32_t low;
    uint32_t high;
  };

  template <int kFirst>
  static TILEQ_DEVICE void read_planes(const uint8_t* tile, Quartet (&codes)[kQuartets]) {
    if constexpr (kFirst < L::layout().code_bits) {
      constexpr int kBits = L::layout().code_plane_bits(kFirst);
      constexpr int kAt = L::layout().code_plane_at(kFirst);
      constexpr int kLaneBits = kQuartets * kBits;
      const int first = lane_index() * kLaneBits;
      const auto words = load<Words<(kLaneBits + 7) / 8>>(tile + kAt + first / 8 * 4);
      TILEQ_UNROLLED
      for (int i = 0; i < kQuartets; ++i) {
        const uint32_t fields = words.at[i * kBits / 8] >> (first % 8) >> (i * kBits % 8) &
                                ((1U << kBits) - 1) * kEachByte;
        (kFirst < 8 ? codes[i].low : codes[i].high) |= fields << (kFirst % 8);
      }
      read_planes<kFirst + kBits>(tile, codes);
    }
  }

  static TILEQ_DEVICE uint32_t code(const Quartet& codes, int i) {
    // The sign of a high byte supplies the zeros, unless codes fill it.
    const uint32_t both = permute(codes.low, codes.high, 0xCC40 + 0x1111 * i);
    return L::layout().code_bits < 16 ? both : both & 0xFFFF;
  }

  static TILEQ_DEVICE uint32_t entry(uint32_t code) {
    return load<uint32_t>(shared_memory() + 4 * code);
  }

  // An entry is a selector for each weight. The table has four letters and then the same negated,
  // or shifted, so a sign or a shift is the selector's third bit.
  static TILEQ_DEVICE void select_letters(Quartet codes, uint32_t signs,
                                          const uint32_t (&shifted)[kGroups],
                                          uint32_t (&quads)[8]) {
    constexpr Layout kLayout = L::layout();
    uint32_t shifts = 0;
    if constexpr (kLayout.has_octet_shifts()) {
      constexpr int kBit = kLayout.index_bits() - 8;
      shifts = (codes.high >> kBit & kEachByte) * 0x44;
      codes.high &= ((1U << kBit) - 1) * kEachByte;
    }
    const auto table = load<Words<2>>(shared_memory() + kLayout.letters_at());
    const uint32_t plain = table.at[0] ^ kFrom128;
    const uint32_t other = table.at[1] ^ kFrom128;
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      uint32_t selectors = entry(code(codes, i));
      if (kLayout.has_signs) selectors |= (i == 3 ? signs >> 1 : signs << (2 - i)) & 0x44444444;
      if (kLayout.has_octet_shifts()) selectors |= permute(shifts, 0, 0x1111 * i);
      const uint32_t letters = shifted[i * kGroups / 4] != 0 ? other : plain;
      quads[2 * i] = permute(letters, other, selectors);
      quads[2 * i + 1] = permute(letters, other, selectors >> 16);
    }
  }

  // Four levels from state `first` on, plus `offset`. A product adds a state's bytes up in its top.
  static TILEQ_DEVICE uint32_t trellis_quad(uint32_t code, int first, uint32_t offset) {
    constexpr uint32_t kMultipliers[] = {Trellis::multiplier(0), Trellis::multiplier(1),
                                         Trellis::multiplier(2), Trellis::multiplier(3),
                                         Trellis::multiplier(4), Trellis::multiplier(5),
                                         Trellis::multiplier(6), Trellis::multiplier(7)};
    uint32_t sums[4];
    TILEQ_UNROLLED
    for (int j = 0; j < 4; ++j) {
      const uint32_t state = (code + Trellis::kSeedOffset) * kMultipliers[first + j];
      sums[j] = (state & Trellis::kMask) * kEachByte + ((offset - Trellis::kMiddle) << 24);
    }
    return permute(permute(sums[0], sums[1], 0x73), permute(sums[2], sums[3], 0x73), 0x5410);
  }

  static TILEQ_DEVICE uint32_t quad(const Quartet* codes, int q, uint32_t signs) {
    constexpr Layout kLayout = L::layout();
    const int index = 4 * q / kLayout.code_weights;
    const uint32_t own = code(codes[index / 4], index % 4);
    const int first = 4 * q % kLayout.code_weights;
    if constexpr (kLayout.is_trellis && !kLayout.has_signs) {
      return trellis_quad(own, first, kOffset);
    } else {
      // No byte of level + 128 is zero, so negating them borrows nothing from a neighbour.
      const uint32_t levels = kLayout.is_trellis ? trellis_quad(own, first, 128) : entry(own);
      const uint32_t negated = signs >> q & kEachByte;
      return (levels - negated) ^ negated * 255 ^ kFrom128;
    }
  }
};

// To the tensor-core kernels all codewords are one layout, with groups of 16 and no shifts. They
// thus share the code that folds them.
struct AnyCodewords {
  static constexpr Layout layout() {
    return {.code_bits = 8, .group_weights = 16, .offset = 128, .folds = true};
  }
};

template <>
class Tile<AnyCodewords> {
 public:
  TILEQ_DEVICE Tile(const MatrixView& matrix, const uint8_t* bytes) {
    visit_layout<EveryLayout, kPlainLayouts, kLayoutCount>(
        matrix.branch, [&](auto layout) TILEQ_INLINED { unpack<decltype(layout)>(bytes); });
  }

  TILEQ_DEVICE float reach() const { return reach_; }
  TILEQ_DEVICE const SliceScales<AnyCodewords>& own_scales() const { return scales_; }
  template <int kTable = 0>
  TILEQ_DEVICE void own_slice(int h, uint32_t (&quads)[8]) const {
    TILEQ_UNROLLED
    for (int q = 0; q < 8; ++q) quads[q] = quads_[h][q];
  }
  TILEQ_DEVICE void signed_slices(const SliceScales<AnyCodewords>& /*scales*/,
                                  uint32_t (&quads)[2][8]) const {
    TILEQ_UNROLLED
    for (int i = 0; i < 16; ++i) quads[i / 8][i % 8] = quads_[i / 8][i % 8] ^ 128 * kEachByte;
  }

 private:
  template <class L>
  TILEQ_DEVICE void unpack(const uint8_t* bytes) {
    const SliceScales<L> scales(bytes, lane_column());
    Codewords<L, 128>::unpack(bytes, scales, quads_);
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      scales_.scale[i / 2][i % 2] = scales.scale[i / 2][i % 2 % SliceScales<L>::kGroups];
    }
    reach_ = L::layout().largest_level / 127.0F;
  }

  SliceScales<AnyCodewords> scales_{};
  uint32_t quads_[2][8];
  float reach_;
};

// As visit_layout, for a kernel that unpacks a Tile. Family::serves all codewords or none.
template <class Family, class Visit>
TILEQ_DEVICE void visit_tile_layout(int branch, const Visit& visit) {
  if constexpr (kServesAny<Family, kPlainLayouts, kLayoutCount>) {
    if (branch >= kPlainLayouts) return visit(AnyCodewords());
  }
  visit_layout<Family, 0, kPlainLayouts>(branch, visit);
}

}  // namespace tileq::cuda::TILEQ_TARGET
