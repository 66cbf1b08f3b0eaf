// As nearest.h, for a trellis. The code that it finds is nearly always the nearest. Here the lanes
// are codewords, and the lanes of x that `rows` lists take turns. Included inside a target region:
// see base/simd/target.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/simd/target.h"
#include "quants/search/codewords/trellis_index.h"

namespace tileq::search {

template <class S>
class NearestSeed {
 public:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  static Ints in(const CodewordTree& tree, const Floats* x, const Floats* w,
                 std::span<const int> rows) {
    const Targets<kOctetWeights / 2> targets(x, w);
    // All the rows choose their cells first, so that one row's loads overlap another's sums.
    static constexpr std::array kWhole = {0};
    std::array<IntLanes, S::kLanes> cells;
    for (const int row : rows) cells[row] = ranked(targets.scan(row, tree.means, kWhole));
    alignas(64) int32_t codes[S::kLanes] = {};
    for (const int row : rows)
      codes[row] = targets.nearest(row, tree.cells, std::span(cells[row]).first(tree.probes));
    return S::load_ints(codes);
  }

  static Ints in(const CodewordGrid& grid, const Floats* x, const Floats* w,
                 std::span<const int> rows) {
    constexpr int kPairs = CodewordGrid::kWeights / 2;
    Ints cell{};
    for (int j = 0, stride = 1; j < CodewordGrid::kWeights; ++j, stride *= CodewordGrid::kSide) {
      for (const float edge : grid.edges) cell += x[j] > edge ? Ints{} + stride : Ints{};
    }
    alignas(64) int32_t cells[S::kLanes];
    S::store_ints(cells, cell);
    const size_t lines = size_t{kPairs} * grid.cells.vectors;
    for (const int row : rows) {
      for (size_t i = 0; i < lines; ++i)
        __builtin_prefetch(&grid.cells.pairs[cells[row] * lines + i]);
    }
    const Targets<kPairs> targets(x, w);
    alignas(64) int32_t codes[S::kLanes] = {};
    for (const int row : rows) codes[row] = targets.nearest(row, grid.cells, {&cells[row], 1});
    return S::load_ints(codes);
  }

 private:
  // The nearest in each lane. An error's last four bits are its lane's number, so no two are equal.
  struct Winners {
    IntLanes places;
    IntLanes errors;
  };

  // Each row's weights and the roots of their says, as pairs of int16.
  template <int kPairs>
  class Targets {
   public:
    TILEQ_INLINE Targets(const Floats* x, const Floats* w) {
      // Differences then fit an int16, and the sum of their weighed squares an int32.
      const auto narrow = [&](int j) {
        const Floats within = S::min(S::max(x[j], S::splat(-255.0F)), S::splat(255.0F));
        return S::round(within * float{PointLists::kLevelUnit});
      };
      Floats most = w[0];
      for (int j = 1; j < 2 * kPairs; ++j) most = S::max(most, w[j]);
      const Floats inverse = 1 / most;
      const auto fraction = [&](int j) { return S::round(16384 * root_of(w[j] * inverse)); };
      for (int p = 0; p < kPairs; ++p) {
        S::store_ints(levels_[p], (narrow(2 * p) & 0xFFFF) | narrow(2 * p + 1) << 16);
        S::store_ints(fractions_[p], fraction(2 * p) | fraction(2 * p + 1) << 16);
      }
    }

    TILEQ_INLINE Winners scan(int row, const PointLists& points,
                              std::span<const int32_t> lists) const {
      static constexpr IntLanes kNumbers{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
      Ints target[kPairs];
      Ints fractions[kPairs];
      for (int p = 0; p < kPairs; ++p) {
        target[p] = Ints{} + levels_[p][row];
        fractions[p] = Ints{} + fractions_[p][row];
      }
      const int vectors = points.vectors;
      Winners winners;
      for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
        Ints least = Ints{} + std::numeric_limits<int32_t>::max();
        const Ints lanes = S::load_ints(&kNumbers[lane]);
        Ints found{};
        for (const int list : lists) {
          const IntLanes* own = &points.pairs[size_t{kPairs} * list * vectors];
          Ints place = lanes + list * vectors * kGroupLanes;
          for (int i = 0; i < vectors; ++i, own += kPairs, place += kGroupLanes) {
            Ints error{};
            TILEQ_UNROLL
            for (int p = 0; p < kPairs; ++p) {
              const Ints miss =
                  S::weigh_differences(target[p], S::load_ints(&own[p][lane]), fractions[p]);
              error = S::dot_pairs(error, miss, miss);
            }
            found = error < least ? place : found;
            least = error < least ? error : least;
          }
        }
        S::store_ints(&winners.places[lane], found);
        S::store_ints(&winners.errors[lane], (least & -kGroupLanes) | lanes);
      }
      return winners;
    }

    TILEQ_INLINE int nearest(int row, const PointLists& points,
                             std::span<const int32_t> lists) const {
      const Winners winners = scan(row, points, lists);
      int32_t least = winners.errors[0];
      for (const int32_t error : winners.errors) least = std::min(least, error);
      return points.codes[winners.places[least % kGroupLanes]];
    }

   private:
    alignas(64) int32_t levels_[kPairs][S::kLanes];
    alignas(64) int32_t fractions_[kPairs][S::kLanes];
  };

  TILEQ_INLINE static Floats root_of(Floats value) {
    float each[S::kLanes];
    S::store(each, value);
#pragma omp simd
    for (int lane = 0; lane < S::kLanes; ++lane) each[lane] = std::sqrt(each[lane]);
    return S::load(each);
  }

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
};

}  // namespace tileq::search
