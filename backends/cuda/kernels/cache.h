// Putting keys and values in a cache: see backends/half_range.h.
#pragma once

#include "backends/cuda/kernels/vectors.h"

namespace tileq::cuda::TILEQ_TARGET {

TILEQ_DEVICE float two_to(int exponent) { return as_float(power_of_two_bits(exponent)); }

// For a warp: the exponent of a vector of which each lane holds some values.
template <int kCount>
TILEQ_DEVICE int exponent_of(const float (&x)[kCount]) {
  float largest = 0;
  TILEQ_UNROLLED
  for (const float value : x) largest = fmaxf(largest, fminf(fabsf(value), INFINITY));
  largest = max_of_lanes(largest, kWarpLanes);
  return largest < INFINITY ? half_range_exponent(as_bits(largest)) : CacheExponents::kNotFinite;
}

// What the halves of a vector with that exponent are to be multiplied by.
TILEQ_DEVICE float scale_of(int exponent) {
  return exponent == CacheExponents::kNotFinite ? NAN : two_to(exponent);
}

// A value of that vector, in the range of fp16.
TILEQ_DEVICE float within_half(float value, int exponent) {
  return exponent == CacheExponents::kNotFinite ? 0 : value * two_to(-exponent);
}

// For a warp: a lane's value of a group of a q8_0 cache.
TILEQ_DEVICE void store_coded(float value, uint8_t* code_place, uint8_t* scale_place) {
  static_assert(kCacheGroup == kWarpLanes);
  const float largest = max_of_lanes(fabsf(value), kWarpLanes);
  uint32_t scale = pack_halves(largest / 127, 0);
  if (half_to_float(scale) * 127 < largest) ++scale;
  store(code_place, static_cast<int8_t>(scale == 0 ? 0 : rintf(value / half_to_float(scale))));
  if (lane_index() == 0) store(scale_place, static_cast<uint16_t>(scale));
}

// For a warp: puts a token's key and value of one head in the cache.
template <int kSize>
TILEQ_DEVICE void store_head(const AttentionArguments& a, int token, int head) {
  float key[kSize / kWarpLanes];
  float value[kSize / kWarpLanes];
  read_vector(a.keys, token, head, a.head_size, key);
  read_vector(a.values, token, head, a.head_size, value);
  uint8_t* memory = a.cache.memory_of(load<int32_t>(a.batch.sequences + token));
  const int64_t index =
      int64_t{head} * a.cache.slots + load<int32_t>(a.batch.positions + token) % a.cache.slots;
  const auto put = [&](const float(&x)[kSize / kWarpLanes], const CacheVectors& vectors) {
    const int exponent = exponent_of(x);
    TILEQ_UNROLLED
    for (int i = 0; i < kSize / kWarpLanes; ++i) {
      if (i * kWarpLanes >= a.head_size) break;
      const int64_t at = index * kSize + i * kWarpLanes + lane_index();
      const float own = within_half(x[i], exponent);
      if (vectors.is_coded) {
        store_coded(own, memory + vectors.elements + at,
                    memory + vectors.scales + at / kCacheGroup * 2);
      } else {
        store(memory + vectors.elements + 2 * at, static_cast<uint16_t>(pack_halves(own, 0)));
      }
    }
    return exponent;
  };
  const int of_key = put(key, a.cache.keys);
  const int of_value = put(value, a.cache.values);
  if (lane_index() == 0)
    store(memory + a.cache.exponents + 4 * index, CacheExponents::of(of_key, of_value));
}

// Block (x, y) takes token x, and each warp one of its key heads.
template <int kSize>
struct StoreInCache {
  using Arguments = AttentionArguments;
  static constexpr const char* kName = "store in cache";
  static constexpr int kThreads = kStoreWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    const int head = block_y() * kStoreWarps + warp_index();
    if (head < a.key_heads) store_head<kSize>(a, block_x(), head);
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
