// Merging the sums of blocks that have split the positions of attention.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// For a warp: 128 of a head's results, from `first` on, out of the sums of so many splits.
TILEQ_DEVICE void merge_splits(const SplitSums& sums, int splits, int64_t head, int first) {
  const float* own = sums.of(std::min(lane_index(), splits - 1), head) + sums.size;
  const auto score = load<float>(own);
  const float fade = power_of_two(score - max_of_lanes(score, kWarpLanes));
  const float weight = lane_index() < splits ? fade : 0;
  const float total = sum_of_lanes(weight * load<float>(own + 1), kWarpLanes);
  float results[4] = {};
  TILEQ_UNROLLED_BY_FOUR
  for (int split = 0; split < splits; ++split) {
    const float factor = as_float(shuffle_xor(as_bits(weight), lane_index() ^ split));
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const int j = std::min(first + i * kWarpLanes + lane_index(), sums.size - 1);
      results[i] = fmaf(factor, load<float>(sums.of(split, head) + j), results[i]);
    }
  }
  TILEQ_UNROLLED
  for (int i = 0; i < 4; ++i) {
    const int j = first + i * kWarpLanes + lane_index();
    if (j < sums.size) store(sums.out + head * sums.size + j, results[i] / total);
  }
}

// Block x takes head x.
struct MergeAttention {
  using Arguments = SplitSums;
  static constexpr const char* kName = "merge attention";
  static constexpr int kThreads = kMaxHeadSize / 4;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    merge_splits(a, a.splits, block_x(), 4 * kWarpLanes * warp_index());
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
