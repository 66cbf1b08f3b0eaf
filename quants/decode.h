#pragma once

#include <cstdint>
#include <span>

#include "quants/format.h"

namespace tileq {

// The definition of what a format's bytes mean. `out` is one whole row.
void decode_row(const Format& format, const uint8_t* row, std::span<float> out);

// `out` is the span's weights.
void decode_terms(const Coding& coding, const Terms& terms, std::span<float> out);

// Whether every weight decodes to a finite number.
bool is_finite(const Terms& terms);
bool is_finite(const Format& format, const uint8_t* row, int64_t row_weights);

}  // namespace tileq
