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

  static Ints in(const CodewordOrthants& orthants, const Floats* x, const Floats* w,
                 std::span<const int> rows) {
    constexpr int kBorders = CodewordOrthants::kBorders;
    // A distance's last bits are its axis, so no two are equal.
    Ints own{};
    Ints distances[kOctetWeights];
    for (int j = 0; j < kOctetWeights; ++j) {
      const Floats above = x[j] - orthants.median;
      own |= above > 0.0F ? Ints{} + (1 << j) : Ints{};
      distances[j] = (__builtin_bit_cast(Ints, w[j] * above * above) & -kOctetWeights) | j;
    }
    Ints borders[kBorders] = {};  // The bit of each axis, from the nearest border on.
    for (int j = 0; j < kOctetWeights; ++j) {
      Ints rank{};
      for (const Ints other : distances) rank -= (other - distances[j]) >> 31;
      for (int k = 0; k < kBorders; ++k) borders[k] |= rank == k ? Ints{} + (1 << j) : Ints{};
    }
    const size_t probes = orthants.probes;
    ListOfEachRow cells[1 << kBorders];
    S::store_ints(cells[0], own);
    for (unsigned i = 1; i < probes; ++i)
      S::store_ints(cells[i], S::load_ints(cells[i & (i - 1)]) ^ borders[__builtin_ctz(i)]);
    return Targets<kOctetWeights / 2>(x, w).nearest(orthants.cells, {cells, probes}, rows);
  }

  static Ints in(const CodewordGrid& grid, const Floats* x, const Floats* w,
                 std::span<const int> rows) {
    constexpr int kPairs = CodewordGrid::kWeights / 2;
    Ints cell{};
    for (int j = 0, stride = 1; j < CodewordGrid::kWeights; ++j, stride *= CodewordGrid::kSide) {
      for (const float edge : grid.edges) cell += x[j] > edge ? Ints{} + stride : Ints{};
    }
    ListOfEachRow cells[1];
    S::store_ints(cells[0], cell);
    const size_t lines = size_t{kPairs} * grid.cells.vectors;
    for (const int row : rows) {
      for (size_t i = 0; i < lines; ++i)
        __builtin_prefetch(&grid.cells.pairs[cells[0][row] * lines + i]);
    }
    return Targets<kPairs>(x, w).nearest(grid.cells, cells, rows);
  }

 private:
  using ListOfEachRow = int32_t[S::kLanes];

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

    TILEQ_INLINE Ints nearest(const PointLists& points, std::span<const ListOfEachRow> lists,
                              std::span<const int> rows) const {
      int32_t found[S::kLanes] = {};
      for (const int row : rows) {
        found[row] = scan(row, points, lists);
        __builtin_prefetch(&points.codes[found[row]]);
      }
      for (int32_t& each : found) each = points.codes[each];
      return S::load_ints(found);
    }

   private:
    // The place of the row's nearest point.
    TILEQ_INLINE int scan(int row, const PointLists& points,
                          std::span<const ListOfEachRow> lists) const {
      static constexpr IntLanes kNumbers{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
      Ints target[kPairs];
      Ints fractions[kPairs];
      for (int p = 0; p < kPairs; ++p) {
        target[p] = Ints{} + levels_[p][row];
        fractions[p] = Ints{} + fractions_[p][row];
      }
      const int vectors = points.vectors;
      IntLanes places;
      IntLanes errors;  // The last four bits are the lane's number.
      for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
        Ints least = Ints{} + std::numeric_limits<int32_t>::max();
        const Ints lanes = S::load_ints(&kNumbers[lane]);
        Ints found{};
        for (const ListOfEachRow& list : lists) {
          const IntLanes* own = &points.pairs[size_t{kPairs} * list[row] * vectors];
          Ints place = lanes + list[row] * vectors * kGroupLanes;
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
        S::store_ints(&places[lane], found);
        S::store_ints(&errors[lane], (least & -kGroupLanes) | lanes);
      }
      int32_t least = errors[0];
      for (const int32_t error : errors) least = std::min(least, error);
      return places[least % kGroupLanes];
    }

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
};

}  // namespace tileq::search
