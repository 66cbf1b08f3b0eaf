// A softmax that meets its scores 32 positions at a time.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// Scores are base-2 logarithms, and above this. It is finite so that differences are never NaN.
inline constexpr float kLeastScore = -1e30F;

// For a warp's 16 queries, of which a lane has g and g + 8. Its arrays are laid out like the sums
// of products, each 8 positions or 8 of the values wide.
struct RunningSoftmax {
  float largest[2] = {kLeastScore, kLeastScore};
  float totals[2] = {};  // Of the lane's own positions.

  // Of a lane's i-th score, among the step's.
  static TILEQ_DEVICE int position(int i) { return i / 2 * 8 + 2 * lane_column() + i % 2; }

  // Turns the scores of query g + 8h into weights, and rescales the sums of earlier steps. A weight
  // counts towards the total times its correction.
  template <int kTiles, int kSumTiles>
  TILEQ_DEVICE void weigh(int h, float (&scores)[kTiles][4], const float (&corrections)[2 * kTiles],
                          float (&sums)[kSumTiles][4]) {
    float most = largest[h];
    TILEQ_UNROLLED
    for (int i = 0; i < 2 * kTiles; ++i) most = fmaxf(most, scores[i / 2][2 * h + i % 2]);
    most = max_of_lanes(most, 4);
    const float fade = power_of_two(largest[h] - most);
    largest[h] = most;
    totals[h] *= fade;
    TILEQ_UNROLLED
    for (int i = 0; i < 2 * kTiles; ++i) {
      float& value = scores[i / 2][2 * h + i % 2];
      value = power_of_two(value - most);
      totals[h] = fmaf(value, corrections[i], totals[h]);
    }
    TILEQ_UNROLLED
    for (int i = 0; i < 2 * kSumTiles; ++i) sums[i / 2][2 * h + i % 2] *= fade;
  }

  TILEQ_DEVICE float total(int h) const { return sum_of_lanes(totals[h], 4); }
};

// Two tiles of sums are laid out like one A operand.
TILEQ_DEVICE Words<4> as_operand(const float (&first)[4], const float (&second)[4]) {
  return {{pack_halves(first[0], first[1]), pack_halves(first[2], first[3]),
           pack_halves(second[0], second[1]), pack_halves(second[2], second[3])}};
}

}  // namespace tileq::cuda::TILEQ_TARGET
