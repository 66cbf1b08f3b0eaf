// The two 16-bit float types. Conversions round to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace tileq {

static_assert(std::endian::native == std::endian::little, "the file formats are little-endian");

struct Half {
  uint16_t bits;
};

struct Bfloat {
  uint16_t bits;
};

inline constexpr float kMaxHalf = 65504.0F;

inline float to_float(float value) { return value; }

inline float to_float(Bfloat value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

inline float to_float(Half value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t rest = value.bits & 0x7FFFU;
  const uint32_t bias = rest >= 0x7C00 ? 0x70000000 : 0x38000000;
  const float magnitude = rest < 0x400 ? static_cast<float>(static_cast<int32_t>(rest)) * 0x1p-24F
                                       : std::bit_cast<float>((rest << 13) + bias);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) | sign);
}

inline Half to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rest = bits & 0x7FFFFFFF;
  uint32_t result = 0;
  if (rest >= 0x47800000) {
    result = rest > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (rest < 0x38800000) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    result = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5F) - 0x3F000000;
  } else {
    result = (rest - 0x38000000 + 0xFFF + ((rest >> 13) & 1)) >> 13;
  }
  return {static_cast<uint16_t>(result | ((bits >> 16) & 0x8000))};
}

inline Bfloat to_bfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return {0x7FC0};
  return {static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
}

// Access to bytes of any alignment and declared type.
template <class T>
T load_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store_as(void* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
}

}  // namespace tileq
