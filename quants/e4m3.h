// The 8-bit float E4M3: a sign, 4 bits of exponent and 3 of fraction. There is no infinity.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>

namespace tileq {

struct E4m3 {
  uint8_t bits;
};

inline constexpr int kLastE4m3 = 126;  // The bits of the largest. The next are NaN.

inline constexpr auto kE4m3 = [] {
  std::array<float, 256> values{};
  for (int bits = 0; bits < 128; ++bits) {
    const int exponent = bits >> 3;
    const int steps = exponent == 0 ? bits : (8 + bits % 8) << (exponent - 1);
    values[bits] = static_cast<float>(steps) / 512;
    values[128 + bits] = -values[bits];
  }
  values[127] = values[255] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

// The bits of the nearest to a value's size, with ties to even. NaN if it is out of range.
constexpr uint8_t e4m3_of_size(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
  const auto size = std::bit_cast<float>(bits);
  if (!(size <= 464)) return kLastE4m3 + 1;
  // Floats from 2^14 up are as far apart as the subnormals, so the addition does the rounding.
  if (size < 0x1p-6F) return static_cast<uint8_t>(std::bit_cast<uint32_t>(size + 0x1p14F));
  return static_cast<uint8_t>((bits - (120U << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20);
}

inline float to_float(E4m3 value) { return kE4m3[value.bits]; }

inline E4m3 to_e4m3(float value) {
  return {
      static_cast<uint8_t>(e4m3_of_size(value) | (std::bit_cast<uint32_t>(value) >> 24 & 0x80))};
}

}  // namespace tileq
