// Making the operands that bfloats.h describes.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
class BfloatPacking {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  using Limits = std::numeric_limits<float>;

  static constexpr int32_t kUpperHalf = ~0xFFFF;

  // Ties go away from zero. A NaN is replaced by one whose bits cannot carry into its sign.
  TILEQ_INLINE static Floats rounded(Floats x) {
    const Floats number = S::abs(x) <= Limits::infinity() ? x : S::splat(Limits::quiet_NaN());
    return S::from_bits((__builtin_bit_cast(Ints, number) + 0x8000) & kUpperHalf);
  }

  // It stays finite, or the second part would cancel it to a NaN.
  TILEQ_INLINE static Floats first_part(Floats x) {
    constexpr float kLargest = 0x1.FEp127F;
    return rounded(S::max(S::splat(-kLargest), S::min(S::splat(kLargest), x)));
  }

  TILEQ_INLINE static Floats word_of(Floats first, Floats second) {
    return S::from_bits(S::shift_right(__builtin_bit_cast(Ints, first), 16) |
                        __builtin_bit_cast(Ints, second));
  }

  template <class Element>
  TILEQ_INLINE static void put(Floats a, Floats b, int parts, float* words, float* second_words) {
    if constexpr (std::is_same_v<Element, Bfloat>) return S::store(words, word_of(a, b));
    if (parts == 1) return S::store(words, word_of(rounded(a), rounded(b)));
    const Floats a_first = first_part(a);
    const Floats b_first = first_part(b);
    S::store(words, word_of(a_first, b_first));
    S::store(second_words, word_of(rounded(a - a_first), rounded(b - b_first)));
  }

  static void pack(const float* x, int count, int parts, FloatSpan& out) {
    float padded[kSliceWeights] = {};
    for (int first = 0; first < count; first += kSliceWeights) {
      const float* slice = x + first;
      if (first + kSliceWeights > count) {
        std::copy(slice, x + count, padded);
        slice = padded;
      }
      float* words = &out.values[first / 2];
      for (int i = 0; i < kSliceWords; i += S::kLanes) {
        put<float>(S::load(slice + i), S::load(slice + kSliceWords + i), parts, words + i,
                   words + kSpanWords + i);
      }
    }
  }

  template <class Element>
  static void fill(const FloatColumns<Element>& w, int count, int parts, BfloatTile& tile) {
    static constexpr Element kZeros[kPanelRows] = {};
    const auto column = [&](int64_t j) {
      return j < count ? w.from(j) : FloatColumns<Element>{kZeros, 0, 0};
    };
    for (int64_t word = 0; word < round_up(count, kSliceWeights) / 2; ++word) {
      const int64_t j = word + word / kSliceWords * kSliceWords;
      const FloatColumns<Element> first = column(j);
      const FloatColumns<Element> second = column(j + kSliceWords);
      for (int64_t row = 0, at = word * kBlockRows; row < kBlockRows; row += S::kLanes) {
        put<Element>(S::load(first.at(0, row)), S::load(second.at(0, row)), parts,
                     &tile.parts[0][at + row], &tile.parts[1][at + row]);
      }
    }
  }

 public:
  static constexpr BfloatKernels with(void (*multiply)(const BfloatProduct&),
                                      int64_t (*spin)(int64_t)) {
    return {pack, fill<float>, fill<Half>, fill<Bfloat>, multiply, spin};
  }
};

}  // namespace tileq::cpu
