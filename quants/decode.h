#pragma once

#include <cstdint>
#include <span>

#include "quants/element.h"
#include "quants/format.h"

namespace tileq {

// The definition of what a format's bytes mean. `out` is one whole row.
void decode_row(const Format& format, const uint8_t* row, std::span<float> out);

// `out` is the span's weights.
void decode_terms(const Coding& coding, const Terms& terms, std::span<float> out);

// The levels of a code of codewords, before any sign or shift. It writes code_weights() of them.
void decode_codeword(const Coding& coding, int code, int8_t* levels);
// Those of a span's first weights, with their signs and shifts.
void decode_codewords(const Coding& coding, const Terms& terms, std::span<int8_t> levels);

// One group of a grouped format.
void decode_group(const Coding& coding, float scale, int zero, const uint8_t* codes,
                  std::span<float> out);

// Whether every weight decodes to a finite number.
bool is_finite(const Terms& terms);
bool is_finite(const Format& format, const uint8_t* row, int64_t row_weights);

}  // namespace tileq
