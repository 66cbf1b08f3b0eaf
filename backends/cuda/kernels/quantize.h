// Makes the records of arguments.h. A warp makes one, and a lane one quad of it.
#pragma once

#include <cfloat>

#include "backends/cuda/kernels/products.h"
#include "backends/outliers.h"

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

  // Leaves in x what rounding has lost, and returns the scale.
  static TILEQ_DEVICE float round_to_bytes(float (&x)[4], float largest, bool marked,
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
    return scale;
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

  // What outliers leave behind can still dwarf their neighbours. That is dropped where its weights
  // are so small that it hardly counts. `inverse` gives the scale of `signal`.
  static TILEQ_DEVICE void drop_idle_remainders(float (&x)[4], const float (&energies)[4],
                                                float inverse, float signal) {
    constexpr float kLarge = 3;          // Times the size of a typical activation.
    constexpr float kIdle = 1.0F / 250;  // Of the product. Rounding leaves up to 1/254 of a value.
    const float all_energy =
        sum_of_lanes(energies[0] + energies[1] + energies[2] + energies[3], kWarpLanes);
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const float square = (x[i] * inverse) * (x[i] * inverse);
      if (square * all_energy > kLarge * kLarge * signal &&
          square * energies[i] <= kIdle * kIdle * signal) {
        x[i] = 0;
      }
    }
  }

  static TILEQ_DEVICE void round_to_records(const Arguments& a, float (&x)[4],
                                            const float (&energies)[4], int count, int64_t at) {
    const bool folded = a.method == Method::kFolded;
    const int lanes = folded ? kWarpLanes : kSliceColumns / 4;
    const float largest = largest_of(x, lanes);
    const float inverse = 1 / fmaxf(max_of_lanes(largest, kWarpLanes), FLT_MIN);
    const float step = largest * inverse / 127;
    float total = 0;
    BlockPowers own;
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const float size = fabsf(x[i]) * inverse;
      total += size;
      own.signal = fmaf(energies[i], size * size, own.signal);
      own.steps = fmaf(energies[i], step * step, own.steps);
      own.squares = fmaf(size, size, own.squares);
    }
    BlockPowers powers{sum_of_lanes(own.signal, kWarpLanes), sum_of_lanes(own.steps, kWarpLanes),
                       sum_of_lanes(own.squares, kWarpLanes)};
    total = sum_of_lanes(total, kWarpLanes);
    const float weight_step = folded ? 1.0F / 127 : 0;
    const bool lopsided = total > 0 && static_cast<float>(count) > kMaxCrest * total;
    if (!lopsided && !powers.is_too_coarse(weight_step)) {
      store_scale(a.records + at, a.method, round_to_bytes(x, largest, false, a.records + at));
      store_scale(a.outliers + at, a.method, 0);  // It may be swept beside a token that has some.
      return;
    }
    store_scale(a.outliers + at, a.method, round_to_bytes(x, largest, false, a.outliers + at));
    drop_idle_remainders(x, energies, inverse, powers.signal);
    const float scale = round_to_bytes(x, largest_of(x, lanes), true, a.records + at);
    powers.steps = 0;  // Two records make the activations as good as exact.
    const bool folds_well = folded && !powers.is_too_coarse(weight_step);
    store_scale(a.records + at, a.method, folds_well && lane_index() / 8 == 1 ? -scale : scale);
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    const int64_t token = block_x();
    const int column = block_y() * block_warps() + warp_index();
    if (column >= a.tile_columns) return;
    int64_t row = token;
    int64_t expert = 0;
    if (a.pairs != nullptr) {
      const int pair = load<int32_t>(a.pairs + token);
      row = pair / a.sharing;
      expert = static_cast<int>(load<float>(a.routes + pair + pair / a.used * a.used));
    }
    float x[4] = {};
    float energies[4] = {};
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const int j = column * kTileColumns + 4 * lane_index() + i;
      if (j >= a.columns) continue;
      x[i] = load<float>(a.x + row * a.columns + j);
      if (a.method != Method::kFloat)
        energies[i] = load<float>(a.energies + expert * a.columns + j);
    }
    const int64_t at = (int64_t{column} * a.tokens + token) * record_bytes(a.method);
    if (a.method == Method::kFloat) return round_to_halves(x, a.records + at);
    round_to_records(a, x, energies, std::min(a.columns - column * kTileColumns, +kTileColumns),
                     at);
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
