// Single values of the float types that a scale can have: fp32, fp16 and bf16.
#pragma once

#include <cstdint>

#include "base/half.h"
#include "quants/coding.h"

namespace tileq {

inline float load_float(Element type, const uint8_t* bytes) {
  if (type == Element::kFloat16) return to_float(load_as<Half>(bytes));
  return type == Element::kBfloat16 ? to_float(load_as<Bfloat>(bytes)) : load_as<float>(bytes);
}

inline void store_float(Element type, float value, uint8_t* bytes) {
  if (type == Element::kFloat16) return store_as(bytes, to_half(value));
  type == Element::kBfloat16 ? store_as(bytes, to_bfloat(value)) : store_as(bytes, value);
}

inline float rounded_to(Element type, float value) {
  if (type == Element::kFloat16) return to_float(to_half(value));
  return type == Element::kBfloat16 ? to_float(to_bfloat(value)) : value;
}

}  // namespace tileq
