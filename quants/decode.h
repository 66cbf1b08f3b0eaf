#pragma once

#include <cstdint>
#include <span>

#include "base/half.h"
#include "quants/format.h"

namespace tileq {

// The definition of what a format's bytes mean. `out` is one whole row.
void decode_row(const Format& format, const uint8_t* row, std::span<float> out);

// `out` is the span's weights.
void decode_terms(const Coding& coding, const Terms& terms, std::span<float> out);

// One group of a grouped format.
void decode_group(const Coding& coding, float scale, int zero, const uint8_t* codes,
                  std::span<float> out);

// One value of a float type.
inline float load_float(Element type, const uint8_t* bytes) {
  if (type == Element::kFloat16) return to_float(load_as<Half>(bytes));
  return type == Element::kBfloat16 ? to_float(load_as<Bfloat>(bytes)) : load_as<float>(bytes);
}

// Whether every weight decodes to a finite number.
bool is_finite(const Terms& terms);
bool is_finite(const Format& format, const uint8_t* row, int64_t row_weights);

}  // namespace tileq
