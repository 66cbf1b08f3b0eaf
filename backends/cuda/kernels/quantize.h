// Makes the records of arguments.h. A warp makes one, and a lane one quad of it.
#pragma once

#include <cfloat>

#include "backends/cuda/kernels/products.h"

namespace tileq::cuda::TILEQ_TARGET {

struct Quantize {
  using Arguments = QuantizeArguments;
  static constexpr const char* kName = "quantize";
  static constexpr int kThreads = kQuantizeWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  // The largest over the mean size, beyond which a typical value is under three steps of the scale.
  static constexpr float kMaxCrest = 35;

  // A NaN counts as infinite, which spoils the token's results as it should.
  static TILEQ_DEVICE float largest_of(const float (&x)[4], int lanes) {
    float largest = 0;
    TILEQ_UNROLLED
    for (const float value : x) largest = fmaxf(largest, fminf(fabsf(value), INFINITY));
    return max_of_lanes(largest, lanes);
  }

  static TILEQ_DEVICE void store_scale(uint8_t* record, Method method, float scale) {
    if (lane_index() % 8 == 0)
      store(record + record_values_bytes(method) + lane_index() / 2, scale);
  }

  // Leaves in x what rounding has lost.
  static TILEQ_DEVICE void round_to_bytes(float (&x)[4], float largest, bool marked, Method method,
                                          uint8_t* record) {
    const float size = as_float(as_bits(fmaxf(largest / 127, FLT_MIN)) & ~3U);  // See kSumBias.
    const float scale = marked ? -size : size;
    const float inverse = 1 / scale;
    uint32_t quad = 0;
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const float biased = fmaf(x[i], inverse, kSumBias);
      quad |= (as_bits(biased) & 255) << (8 * i);
      x[i] = fmaf(kSumBias - biased, scale, x[i]);
    }
    store(record + 4 * lane_index(), quad);
    store_scale(record, method, scale);
  }

  static TILEQ_DEVICE void round_to_halves(const float (&x)[4], uint8_t* record) {
    // A power of two, so that the largest lands between 2^14 and 2^15.
    const float largest = fmaxf(largest_of(x, kWarpLanes), 0x1p-112F);
    const float scale = as_float(as_bits(largest) & 0x7F800000) * 0x1p-14F;
    const float inverse = 1 / scale;
    store(record + half_quad_at(lane_index() / 8, lane_index() % 8),
          Words<2>{{pack_halves(x[0] * inverse, x[1] * inverse),
                    pack_halves(x[2] * inverse, x[3] * inverse)}});
    store_scale(record, Method::kFloat, scale);
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    const int64_t token = block_x();
    const int column = block_y() * block_warps() + warp_index();
    if (column >= a.tile_columns) return;
    const int64_t row = a.pairs == nullptr ? token : load<int32_t>(a.pairs + token) / a.sharing;
    float x[4];
    float total = 0;
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const int j = column * kTileColumns + 4 * lane_index() + i;
      x[i] = j < a.columns ? load<float>(a.x + row * a.columns + j) : 0;
      total += fabsf(x[i]);
    }
    const int64_t at = (int64_t{column} * a.tokens + token) * record_bytes(a.method);
    if (a.method == Method::kFloat) return round_to_halves(x, a.records + at);

    const int lanes = a.method == Method::kDirect ? kUnitColumns / 4 : kWarpLanes;
    const float largest = largest_of(x, lanes);
    const int count = std::min(a.columns - column * kTileColumns, +kTileColumns);
    const float mean = sum_of_lanes(total, kWarpLanes) / static_cast<float>(count);
    const bool lopsided = ballot(largest > kMaxCrest * mean) != 0;
    round_to_bytes(x, largest, lopsided, a.method, a.records + at);
    if (lopsided) {
      round_to_bytes(x, largest_of(x, lanes), false, a.method, a.remainders + at);
    } else {
      store_scale(a.remainders + at, a.method, 0);  // It may be swept beside a token that has one.
    }
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
