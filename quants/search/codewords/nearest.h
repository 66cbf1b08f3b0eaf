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
  static Ints in(const NibbleTable& table, const Book& book, const Floats* x, const float* w) {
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
  static Ints in(EvenFours /*rule*/, const Book& book, const Floats* x, const float* w) {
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

  // A code, which is nearly always the nearest. Here the lanes are codewords, and the lanes of x
  // that `rows` lists take turns.
  template <int kPairs>
  static Ints in(const CodewordTree& tree, const Floats* x, const float* w,
                 std::span<const int> rows) {
    // Differences then fit an int16, and the sum of their weighed squares an int32.
    const auto narrow = [&](int j) {
      const Floats within = S::min(S::max(x[j], S::splat(-255.0F)), S::splat(255.0F));
      return S::round(within * float{CodewordTree::kLevelUnit});
    };
    const float most = *std::max_element(w, w + ptrdiff_t{2} * kPairs);
    const auto fraction = [&](int j) { return static_cast<int>(16384 * std::sqrt(w[j] / most)); };
    alignas(64) int32_t targets[kPairs][S::kLanes];
    Ints fractions[kPairs];
    for (int p = 0; p < kPairs; ++p) {
      S::store_ints(targets[p], (narrow(2 * p) & 0xFFFF) | narrow(2 * p + 1) << 16);
      fractions[p] = Ints{} + (fraction(2 * p) | fraction(2 * p + 1) << 16);
    }
    const auto scan = [&](int row, std::span<const int32_t> cells, std::span<const IntLanes> pairs,
                          int vectors) {
      Ints target[kPairs];
      for (int p = 0; p < kPairs; ++p) target[p] = Ints{} + targets[p][row];
      return nearest_in_lanes<kPairs>(pairs, cells, vectors, target, fractions);
    };
    // All the rows choose their cells first, so that one row's loads overlap another's sums.
    static constexpr std::array kWhole = {0};
    std::array<IntLanes, S::kLanes> cells;
    for (const int row : rows)
      cells[row] = ranked(scan(row, kWhole, tree.means, tree.mean_vectors));
    alignas(64) int32_t codes[S::kLanes] = {};
    for (const int row : rows) {
      const Winners winners =
          scan(row, std::span(cells[row]).first(tree.probes), tree.members, tree.cell_vectors);
      int32_t least = winners.errors[0];
      for (const int32_t error : winners.errors) least = std::min(least, error);
      codes[row] = tree.codes[winners.places[least % kGroupLanes]];
    }
    return S::load_ints(codes);
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static constexpr int kAbsent = 1 << 30;

  // The nearest in each lane. An error's last four bits are its lane's number, so no two are equal.
  struct Winners {
    IntLanes places;
    IntLanes errors;
  };

  TILEQ_INLINE static IntLanes ranked(const Winners& winners) {
    IntLanes ranks;
    for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
      const Ints own = S::load_ints(&winners.errors[lane]);
      Ints rank{};
      TILEQ_UNROLL
      for (int i = 0; i < kGroupLanes; ++i) rank -= (winners.errors[i] - own) >> 31;
      S::store_ints(&ranks[lane], rank);
    }
    IntLanes places;
    TILEQ_UNROLL
    for (int i = 0; i < kGroupLanes; ++i) places[ranks[i]] = winners.places[i];
    return places;
  }

  TILEQ_INLINE static Ints bits_of(Floats value) { return __builtin_bit_cast(Ints, value); }

  TILEQ_INLINE static Ints least_of(Ints a, Ints b) { return a < b ? a : b; }

  // A nibble of a codeword is two digits, one, or half of one. The errors are integers whose last
  // byte is zero, and no codeword's sum reaches kAbsent.
  template <int kWeights>
  TILEQ_INLINE static void find_nibble_errors(const Book& book, const Floats* x, const float* w,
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

  // Among the `cells` of `pairs`, each of which is so many vectors.
  template <int kPairs>
  TILEQ_INLINE static Winners nearest_in_lanes(std::span<const IntLanes> pairs,
                                               std::span<const int32_t> cells, int vectors,
                                               const Ints (&target)[kPairs],
                                               const Ints (&fractions)[kPairs]) {
    static constexpr IntLanes kLaneNumbers{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
    Winners winners;
    for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
      Ints least = Ints{} + std::numeric_limits<int32_t>::max();
      const Ints lanes = S::load_ints(&kLaneNumbers[lane]);
      Ints found{};
      for (const int cell : cells) {
        const IntLanes* own = &pairs[size_t{kPairs} * cell * vectors];
        Ints place = lanes + cell * vectors * kGroupLanes;
        for (int i = 0; i < vectors; ++i, own += kPairs, place += kGroupLanes) {
          Ints error{};
          TILEQ_UNROLL
          for (int p = 0; p < kPairs; ++p) {
            const Ints miss =
                S::weigh_differences(target[p], S::load_ints(&own[p][lane]), fractions[p]);
            error = S::dot_pairs(error, miss, miss);
          }
          found = error < least ? place : found;
          least = least_of(error, least);
        }
      }
      S::store_ints(&winners.places[lane], found);
      S::store_ints(&winners.errors[lane], (least & -kGroupLanes) | lanes);
    }
    return winners;
  }
};

}  // namespace tileq::search
