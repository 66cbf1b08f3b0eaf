// The one description of a weight format. Every quantized format is a case of
//
//   weight = scale * group scale * (level[code] + group shift) - minimum scale * group minimum
//
// A format states which of these terms it has (Coding) and moves them in and out of its bytes
// (Terms). Decoding, encoding and every backend work from those two alone.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace tileq {

// Rows are handled a span at a time. Only the last span of a row may be shorter.
inline constexpr int kSpanWeights = 256;
inline constexpr int kMaxSpanGroups = 16;

enum class ScaleKind {
  kHalfPerGroup,  // Each group has an fp16 scale, and there is none above it.
  kHalfPerSpan,   // Groups have integer scales, under one fp16 for the span.
  kFloatPerRow,   // Groups have integer scales, under one fp32 for the row.
};

// One span's terms. Those that a format lacks keep these values.
struct Terms {
  float scale = 1;
  float minimum_scale = 0;
  std::array<float, kMaxSpanGroups> float_scales{};
  std::array<uint8_t, kMaxSpanGroups> scale_codes{};  // See IntegerScales.
  std::array<uint8_t, kMaxSpanGroups> minimums{};
  std::array<uint8_t, kMaxSpanGroups> shifted{};  // 0 or 1.
  std::array<uint8_t, kSpanWeights> codes{};
};

// Integer group scales: first + step * code. They all fit an int8.
struct IntegerScales {
  int first = 0;
  int step = 1;
  int count = 0;

  constexpr int value(int code) const { return first + step * code; }
  constexpr int code(int value) const { return (value - first) / step; }
  constexpr int last() const { return value(count - 1); }
};

struct Coding {
  int code_bits = 0;
  int group_weights = 0;

  // The levels in ascending order or, where there is no table, code - zero_code. They fit an int8,
  // with the shift too.
  std::span<const int8_t> table{};
  int zero_code = 0;
  int shift = 0;

  ScaleKind scale_kind = ScaleKind::kHalfPerGroup;
  IntegerScales scales{};
  int largest_minimum = 0;

  // The encoder avoids lower codes than these, because the format's first encoder never wrote them
  // and other engines' kernels may count on that.
  int first_encoded_code = 0;
  int first_encoded_scale_code = 0;

  constexpr int last_code() const { return (1 << code_bits) - 1; }
  constexpr int level(int code) const { return table.empty() ? code - zero_code : table[code]; }
  constexpr int largest_level() const { return std::max(-level(0), level(last_code()) + shift); }
  constexpr bool has_integer_scales() const { return scale_kind != ScaleKind::kHalfPerGroup; }

  constexpr float group_scale(const Terms& terms, int group) const {
    return has_integer_scales() ? static_cast<float>(scales.value(terms.scale_codes[group]))
                                : terms.float_scales[group];
  }
};

enum class Element { kCoded, kFloat32, kFloat16, kBfloat16 };

struct Identity {
  std::string_view name;
  uint32_t gguf_id = 0;
  uint32_t file_type = 0;       // general.file_type of a model that is mostly this format.
  std::string_view fallback{};  // The format for rows that are not whole blocks.
};

struct Format : Identity {
  Element element = Element::kCoded;
  int block_weights = 1;
  int block_bytes = 0;

  // The rest is for coded formats. `first` counts weights from the start of the row and is a
  // multiple of kSpanWeights; `count` is whole blocks, at most one span.
  Coding coding{};
  Terms (*read_terms)(const uint8_t* row, int64_t first, int count) = nullptr;
  void (*write_terms)(const Terms& terms, int64_t first, int count, uint8_t* row) = nullptr;

  constexpr bool is_coded() const { return element == Element::kCoded; }
  constexpr bool fits(int64_t row_weights) const { return row_weights % block_weights == 0; }
  constexpr int row_header_bytes() const {
    return coding.scale_kind == ScaleKind::kFloatPerRow ? sizeof(float) : 0;
  }
  constexpr int64_t row_bytes(int64_t row_weights) const {
    return row_header_bytes() + row_weights / block_weights * block_bytes;
  }
};

// The number of weights in the span that starts at `first`.
constexpr int span_weights(int64_t row_weights, int64_t first) {
  return static_cast<int>(std::min<int64_t>(kSpanWeights, row_weights - first));
}

std::span<const Format> all_formats();

// Null if there is none. Names ignore case.
const Format* find_format(uint32_t gguf_id);
const Format* find_format(std::string_view name);

// Refuses an unknown name, listing the known ones.
const Format& format_named(std::string_view name);

}  // namespace tileq
