// The KV cache holds fp16, but keys and values need not be within its range. A head's vector that
// is not is stored divided by a power of two.
#pragma once

#include <cstdint>

namespace tileq {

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

}  // namespace tileq
