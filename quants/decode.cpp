#include "quants/decode.h"

#include <cmath>
#include <limits>

#include "quants/e4m3.h"
#include "quants/grouped.h"

namespace tileq {
namespace {

template <class Stored>
void decode_floats(const uint8_t* row, std::span<float> out) {
  for (size_t j = 0; j < out.size(); ++j) {
    out[j] = to_float(load_as<Stored>(row + j * sizeof(Stored)));
  }
}

// Without an early exit, so that it vectorizes.
template <class Bits>
bool no_exponent_is_full(const uint8_t* row, int64_t count, Bits exponent) {
  Bits full = 0;
  for (int64_t j = 0; j < count; ++j) {
    full |= (load_as<Bits>(row + j * sizeof(Bits)) & exponent) == exponent;
  }
  return full == 0;
}

// An fp32 scale has to leave room for an int8 group scale and an int8 level.
constexpr float kLargestScale = std::numeric_limits<float>::max() / (128 * 128);

}  // namespace

void decode_group(const Coding& coding, float scale, int zero, const uint8_t* codes,
                  std::span<float> out) {
  const std::span<const float> levels = coding.get<RealLevels>().exact;
  if (levels.empty()) {
    const int step = coding.level_step();
    for (size_t j = 0; j < out.size(); ++j)
      out[j] = scale * static_cast<float>(step * codes[j] - zero);
  } else {
    for (size_t j = 0; j < out.size(); ++j) out[j] = scale * levels[codes[j]];
  }
}

void decode_codeword(const Coding& coding, int code, int8_t* levels) {
  const int weights = coding.code_weights();
  if (coding.has<Codebook>()) {
    const auto book = coding.get<Codebook>();
    for (int j = 0; j < weights; ++j)
      levels[j] = book.letters[Codebook::digit(book.codewords[code], weights, j)];
    return;
  }
  uint32_t state = code + Trellis::kSeedOffset;
  for (int j = 0; j < weights; ++j) {
    state *= Trellis::kMultiplier;
    const int level = Trellis::level(state);
    levels[j] = static_cast<int8_t>(coding.has_signs() ? std::abs(level) : level);
  }
}

void decode_codewords(const Coding& coding, const Terms& terms, std::span<int8_t> levels) {
  const int weights = coding.code_weights();
  for (int first = 0, index = 0; first < std::ssize(levels); first += weights, ++index)
    decode_codeword(coding, terms.wide_code(index), &levels[first]);
  for (int first = 0; first < std::ssize(levels); first += kOctetWeights) {
    const int shift = coding.shift() * terms.shifted[first / coding.shift_weights()];
    const int signs = terms.signs[first / kOctetWeights];
    for (int j = 0; j < kOctetWeights; ++j) {
      int8_t& level = levels[first + j];
      level = static_cast<int8_t>(level * (1 - 2 * (signs >> j & 1)) + shift);
    }
  }
}

void decode_terms(const Coding& coding, const Terms& terms, std::span<float> out) {
  const int size = coding.group_weights();
  if (coding.has_codewords()) {
    std::array<int8_t, kSpanWeights> levels{};
    decode_codewords(coding, terms, std::span(levels).first(out.size()));
    for (int g = 0; g < std::ssize(out) / size; ++g) {
      const float scale = terms.scale * coding.group_scale(terms, g);
      for (int j = g * size; j < (g + 1) * size; ++j)
        out[j] = scale * static_cast<float>(levels[j]);
    }
    return;
  }
  if (coding.has<FloatScales>()) {
    for (size_t g = 0; g < out.size() / size; ++g) {
      decode_group(coding, terms.float_scales[g], terms.zeros[g], &terms.codes[g * size],
                   out.subspan(g * size, size));
    }
    return;
  }
  const std::span<const int8_t> table = coding.table();
  const int shift = coding.shift();
  const int zero_code = coding.zero_code();
  for (int g = 0; g < std::ssize(out) / size; ++g) {
    const float scale = terms.scale * coding.group_scale(terms, g);
    const float minimum = coding.minimum(terms, g);
    const int addend = shift * terms.shifted[g] - zero_code;
    for (int j = g * size; j < (g + 1) * size; ++j) {
      const int entry = table.empty() ? terms.codes[j] : table[terms.codes[j]];
      out[j] = scale * static_cast<float>(entry + addend) - minimum;
    }
  }
}

void decode_row(const Format& format, const uint8_t* row, std::span<float> out) {
  switch (format.element) {
    case Element::kFloat32:
      return decode_floats<float>(row, out);
    case Element::kFloat16:
      return decode_floats<Half>(row, out);
    case Element::kBfloat16:
      return decode_floats<Bfloat>(row, out);
    case Element::kFloat8:
      return decode_floats<E4m3>(row, out);
    case Element::kCoded:
      if (format.is_grouped()) {
        GroupedRow terms(format, std::ssize(out));
        terms.read(format, row);
        return terms.decode(format, out);
      }
      for (int64_t first = 0; first < std::ssize(out); first += kSpanWeights) {
        const int count = span_weights(std::ssize(out), first);
        decode_terms(format.coding, format.read_terms(row, first, count),
                     out.subspan(first, count));
      }
  }
}

bool is_finite(const Terms& terms) {
  float total = std::fabs(terms.scale) + std::fabs(terms.minimum_scale);
#pragma omp simd reduction(+ : total)
  for (int g = 0; g < kMaxSpanGroups; ++g) {
    total += std::fabs(terms.float_scales[g]) + std::fabs(terms.float_minimums[g]);
  }
  return total <= kLargestScale;
}

bool is_finite(const Format& format, const uint8_t* row, int64_t row_weights) {
  switch (format.element) {
    case Element::kFloat32:
      return no_exponent_is_full<uint32_t>(row, row_weights, 0x7F800000);
    case Element::kFloat16:
      return no_exponent_is_full<uint16_t>(row, row_weights, 0x7C00);
    case Element::kBfloat16:
      return no_exponent_is_full<uint16_t>(row, row_weights, 0x7F80);
    case Element::kFloat8:  // Its NaN has a full fraction too.
      return no_exponent_is_full<uint8_t>(row, row_weights, 0x7F);
    case Element::kCoded:
      break;
  }
  if (format.is_grouped()) {
    // As a span of equal scales would be judged.
    for (int64_t at = 0; at < format.row_bytes(row_weights); at += format.block_bytes) {
      const float scale = load_float(format.coding.get<FloatScales>().type, row + at);
      if (!(std::fabs(scale) <= kLargestScale / kMaxSpanGroups)) return false;
    }
    return true;
  }
  for (int64_t first = 0; first < row_weights; first += kSpanWeights) {
    if (!is_finite(format.read_terms(row, first, span_weights(row_weights, first)))) return false;
  }
  return true;
}

}  // namespace tileq
