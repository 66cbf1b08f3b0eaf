// The table of kernels for a SIMD wrapper. Included inside its target region.
#pragma once

#include <algorithm>
#include <utility>

#include "quants/search/codewords/trial_kernel.h"
#include "quants/search/lane_search.h"

namespace tileq::search {

// Interleaves the lanes from kFirst of two vectors.
template <class S, size_t kFirst, size_t... kLane>
TILEQ_INLINE typename S::Floats zip(typename S::Floats a, typename S::Floats b,
                                    std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * S::kLanes)...);
}

// Zipping each row with the one half way down, once for each bit of a lane's number, transposes.
template <class S>
TILEQ_INLINE void transpose(typename S::Floats (&rows)[S::kLanes]) {
  if constexpr (S::kLanes > 1) {
    constexpr int kHalf = S::kLanes / 2;
    TILEQ_UNROLL
    for (int bit = 1; bit < S::kLanes; bit *= 2) {
      typename S::Floats zipped[S::kLanes];
      TILEQ_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        zipped[2 * i] = zip<S, 0>(rows[i], rows[i + kHalf], std::make_index_sequence<S::kLanes>());
        zipped[2 * i + 1] =
            zip<S, kHalf>(rows[i], rows[i + kHalf], std::make_index_sequence<S::kLanes>());
      }
      TILEQ_UNROLL
      for (int i = 0; i < S::kLanes; ++i) rows[i] = zipped[i];
    }
  }
}

template <class S>
void deal(std::span<const float> values, int group_weights, Columns& out) {
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
    for (int j = 0; j < group_weights; j += S::kLanes) {
      typename S::Floats square[S::kLanes];
      TILEQ_UNROLL
      for (int i = 0; i < S::kLanes; ++i) {
        const size_t at = (lane + i) * group_weights + j;
        square[i] = at < values.size() ? S::load(&values[at]) : typename S::Floats{};
      }
      transpose<S>(square);
      TILEQ_UNROLL
      for (int i = 0; i < S::kLanes; ++i) S::store(&out[j + i][lane], square[i]);
    }
  }
}

template <class S, int kCells>
void fit_freely(const Settings& settings, Groups& groups) {
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes)
    LaneSearch<S, kCells>(settings, groups, lane).fit_freely(groups.free);
}

template <class S, int kCells>
void fit_integers(const Settings& settings, const Groups& groups, const GroupFactor* factor,
                  const Lanes& block_scale, const Lanes& block_minimum, IntegerFit& out) {
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
    LaneSearch<S, kCells>(settings, groups, lane)
        .fit_integers(factor, block_scale, block_minimum, out);
  }
}

template <class S, int kCells>
void round(const Settings& settings, const Groups& groups, const GroupFactor* factor,
           const Line& line, Rounded& out) {
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes)
    LaneSearch<S, kCells>(settings, groups, lane).round(factor, line, out);
}

template <class S>
void feed_back(std::span<const Lanes> errors, const float* panel, Lanes* out) {
  constexpr int kAtOnce = S::kRegisters / 2;
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
    for (int first = 0; first < Feedback::kPanelColumns; first += kAtOnce) {
      typename S::Floats sums[kAtOnce] = {};
      for (size_t k = 0; k < errors.size(); ++k) {
        const auto error = S::load(&errors[k][lane]);
        TILEQ_UNROLL
        for (int j = 0; j < kAtOnce; ++j)
          sums[j] += error * panel[k * Feedback::kPanelColumns + first + j];
      }
      TILEQ_UNROLL
      for (int j = 0; j < kAtOnce; ++j) S::store(&out[first + j][lane], sums[j]);
    }
  }
}

template <class S, int kCells = 0>
Kernels vector_kernels(int cells) {
  if constexpr (kCells < Rounding::kMaxCells) {
    if (cells > kCells) return vector_kernels<S, std::max(32, 2 * kCells)>(cells);
  }
  return {deal<S>,          fit_freely<S, kCells>, fit_integers<S, kCells>,
          round<S, kCells>, feed_back<S>,          try_codewords<S>};
}

}  // namespace tileq::search
