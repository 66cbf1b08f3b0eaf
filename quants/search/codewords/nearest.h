// The codeword that is nearest to each lane's weights `x`, which count in levels, by the sum of
// w * (x - level)^2. Included inside a target region: see base/simd/target.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/simd/target.h"
#include "quants/search/codewords/book.h"

namespace tileq::search {

template <class S>
class Nearest {
 public:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  template <int kWeights>
  static Ints in(const NibbleTable& table, const Book& book, const Floats* x, const Floats* w) {
    constexpr int kSeconds = kWeights == 8 ? 9 : kWeights == 4 ? 8 : 1;
    Ints nibbles[4][16];
    find_nibble_errors<kWeights>(book, x, w, nibbles);
    // The lower byte rides in an error's last bits, so that a minimum also says where it is.
    Ints sets[NibbleTable::kMaxSets];
    Ints seconds[kSeconds];
    TILEQ_UNROLL
    for (int value = 0; value < (kWeights == 8 ? 9 : 8); ++value) {
      const int nibble = NibbleTable::nibble_of(value, kWeights);
      sets[value] = nibbles[0][nibble] | nibble;
      if (value < kSeconds) seconds[value] = nibbles[1][nibble] | nibble << 4;
    }
    Ints* next = &sets[NibbleTable::kMaxValues];
    *next++ = Ints{} + kAbsent;
    for (const auto [one, other] : table.unions) *next++ = least_of(sets[one], sets[other]);

    Ints least = Ints{} + kAbsent;
    Ints best_byte{};
    for (const NibbleTable::Upper& upper : table.uppers) {
      Ints error = sets[upper.sets[0]] + seconds[0];
      TILEQ_UNROLL
      for (int value = 1; value < kSeconds; ++value)
        error = least_of(error, sets[upper.sets[value]] + seconds[value]);
      error += nibbles[2][upper.byte & 15] + nibbles[3][upper.byte >> 4];
      best_byte = error < least ? Ints{} + upper.byte : best_byte;
      least = least_of(error, least);
    }
    return (least & 255) | best_byte << 8;
  }

  // Each weight has a nearest letter of even parity, and one of odd. Any odd ones come in pairs.
  static Ints in(EvenFours /*rule*/, const Book& book, const Floats* x, const Floats* w) {
    Floats errors[2] = {Floats{}, S::splat(kInfinity)};
    Ints codewords[2] = {};
    for (int j = 0; j < 4; ++j) {
      Floats own[2] = {S::splat(kInfinity), S::splat(kInfinity)};
      TILEQ_UNROLL
      for (int digit = 0; digit < 16; ++digit) {
        const Floats miss =
            S::from_bits((bits_of(x[j] - book.letters[digit]) & 0x7FFFFFF0) | digit);
        own[__builtin_parity(digit)] = S::min(own[__builtin_parity(digit)], miss);
      }
      const Floats old_errors[2] = {errors[0], errors[1]};
      const Ints old_codewords[2] = {codewords[0], codewords[1]};
      for (int parity = 0; parity < 2; ++parity) {
        const Floats with_even = old_errors[parity] + w[j] * own[0] * own[0];
        const Floats with_odd = old_errors[1 - parity] + w[j] * own[1] * own[1];
        codewords[parity] = with_odd < with_even
                                ? old_codewords[1 - parity] | (bits_of(own[1]) & 15) << (4 * j)
                                : old_codewords[parity] | (bits_of(own[0]) & 15) << (4 * j);
        errors[parity] = S::min(with_odd, with_even);
      }
    }
    return codewords[0];
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static constexpr int kAbsent = 1 << 30;

  TILEQ_INLINE static Ints bits_of(Floats value) { return __builtin_bit_cast(Ints, value); }

  TILEQ_INLINE static Ints least_of(Ints a, Ints b) { return a < b ? a : b; }

  // A nibble of a codeword is two digits, one, or half of one. The errors are integers whose last
  // byte is zero, and no codeword's sum reaches kAbsent.
  template <int kWeights>
  TILEQ_INLINE static void find_nibble_errors(const Book& book, const Floats* x, const Floats* w,
                                              Ints (&out)[4][16]) {
    Floats bound{};
    for (int j = 0; j < kWeights; ++j)
      bound += w[j] * (S::abs(x[j]) + book.largest_level) * (S::abs(x[j]) + book.largest_level);
    const Floats unit = kAbsent * 0.99F / bound;
    const auto error = [&](int j, int digit) {
      return S::round(unit * w[j] * (x[j] - book.letters[digit]) * (x[j] - book.letters[digit])) &
             ~255;
    };
    TILEQ_UNROLL
    for (int n = 0; n < 4; ++n) {
      if constexpr (kWeights == 8) {
        TILEQ_UNROLL
        for (int i = 0; i < 9; ++i)
          out[n][NibbleTable::nibble_of(i, 8)] = error(2 * n, i % 3) + error(2 * n + 1, i / 3);
      } else if (kWeights == 2 && n % 2 == 1) {
        out[n][0] = Ints{};
      } else {
        TILEQ_UNROLL
        for (int digit = 0; digit < 8; ++digit) out[n][digit] = error(n * kWeights / 4, digit);
      }
    }
  }
};

}  // namespace tileq::search
