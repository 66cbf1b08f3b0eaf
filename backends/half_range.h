// A KV cache holds fp16, or int8 with fp16 scales, but keys and values need not be within that
// range. A head's vector that is not is stored divided by a power of two.
#pragma once

#include <cstdint>

namespace tileq {

// How many values of a head share a scale, in a cache of q8_0. The scale is a 127th of the largest,
// rounded up so that no code is clamped.
inline constexpr int kCacheGroup = 32;

// The exponent of that power, from the bits of the vector's largest size, which must be finite. It
// is 0 where fp16 serves as it is, and within +-113 otherwise.
constexpr int half_range_exponent(uint32_t largest_bits) {
  const int exponent = static_cast<int>(largest_bits >> 23) - 127;
  if (largest_bits == 0 || (exponent >= -10 && exponent <= 14)) return 0;
  return exponent < -99 ? -113 : exponent - 14;
}

// The bits of the float 2^exponent.
constexpr uint32_t power_of_two_bits(int exponent) {
  return static_cast<uint32_t>(exponent + 127) << 23;
}

// Of one key head at one position.
struct alignas(4) CacheExponents {
  // A vector that is not finite is stored as zeros. Whichever it is, the key gets this exponent,
  // which makes its scores NaN.
  static constexpr int16_t kNotFinite = INT16_MAX;

  static constexpr CacheExponents of(int key, int value) {
    if (value == kNotFinite) return {kNotFinite, 0};
    return {static_cast<int16_t>(key), static_cast<int16_t>(value)};
  }

  int16_t key;
  int16_t value;
};

}  // namespace tileq
