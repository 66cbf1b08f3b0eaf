// The one description of a weight format. Every quantized format is a case of
//
//   weight = scale * group scale * (level[code] + group shift) - minimum scale * group minimum
//
// where a level is an entry of a table, or the code less a zero point.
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
// Kernels take a row this many weights at a time.
inline constexpr int kSliceWeights = 32;
inline constexpr int kSpanSlices = kSpanWeights / kSliceWeights;

enum class Element { kCoded, kFloat32, kFloat16, kBfloat16 };

constexpr int element_bytes(Element type) { return type == Element::kFloat32 ? 4 : 2; }

enum class ScaleKind {
  kHalfPerGroup,   // Each group has an fp16 scale, and there is none above it.
  kHalfPerSpan,    // Groups have integer scales, under one fp16 for the span.
  kFloatPerRow,    // Groups have integer scales, under one fp32 for the row.
  kFloatPerGroup,  // One float, and perhaps a zero point, serves several slices: see grouped.h.
};

constexpr bool has_integer_scales(ScaleKind kind) {
  return kind == ScaleKind::kHalfPerSpan || kind == ScaleKind::kFloatPerRow;
}

// One span's terms. Those that a format lacks keep these values.
struct Terms {
  float scale = 1;
  float minimum_scale = 0;
  std::array<float, kSpanSlices> float_scales{};
  std::array<float, kSpanSlices> float_minimums{};
  std::array<uint8_t, kMaxSpanGroups> scale_codes{};  // See IntegerScales.
  std::array<uint8_t, kMaxSpanGroups> minimums{};
  std::array<uint8_t, kMaxSpanGroups> shifted{};  // 0 or 1.
  std::array<uint8_t, kMaxSpanGroups> zeros{};    // In every grouped format.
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

  // The levels or, where there is no table, code - zero_code. They fit an int8, with the shift too.
  // The scale search needs them in ascending order.
  std::span<const int8_t> table{};
  int zero_code = 0;
  int shift = 0;

  ScaleKind scale_kind = ScaleKind::kHalfPerGroup;
  IntegerScales scales{};
  int largest_minimum = 0;  // Of integer ones, which go with integer scales.
  bool has_half_minimums = false;

  // The encoder avoids lower codes than these, because the format's first encoder never wrote them
  // and other engines' kernels may count on that.
  int first_encoded_code = 0;
  int first_encoded_scale_code = 0;

  // For kFloatPerGroup, where a group is a slice.
  Element scale_type = Element::kFloat16;
  int scale_weights = 0;   // Each aligned range of this many, up to a span, has the same terms.
  bool has_zeros = false;  // They may differ from zero_code.
  std::span<const float> exact_table{};  // `table` is this times table_scale, rounded.
  float table_scale = 1;
  float narrow_table_scale = 1;  // For kernels that want levels within +-63.

  constexpr int last_code() const { return (1 << code_bits) - 1; }
  constexpr int level(int code) const { return table.empty() ? code - zero_code : table[code]; }
  constexpr int largest_level() const {
    if (table.empty()) return std::max(zero_code, last_code() - zero_code + shift);
    return std::max(-std::ranges::min(table), std::ranges::max(table) + shift);
  }
  constexpr bool has_integer_scales() const { return tileq::has_integer_scales(scale_kind); }
  constexpr bool is_grouped() const { return scale_kind == ScaleKind::kFloatPerGroup; }
  constexpr bool has_minimums() const { return largest_minimum > 0 || has_half_minimums; }
  // Backends then keep the codes of scales and minimums two to a byte.
  constexpr bool has_nibble_scales() const {
    return has_integer_scales() && group_weights == 16 && scales.count <= 16 && scales.step == 1 &&
           largest_minimum < 16;
  }
  // The scales are odd, so backends keep a shift in the lowest bit. It pays only for narrow codes.
  constexpr bool has_shifts_in_scales() const {
    return shift != 0 && scales.step == 2 && scales.first % 2 != 0 && code_bits < 4;
  }

  constexpr float group_scale(const Terms& terms, int group) const {
    return has_integer_scales() ? static_cast<float>(scales.value(terms.scale_codes[group]))
                                : terms.float_scales[group];
  }
  constexpr float minimum(const Terms& terms, int group) const {
    return has_half_minimums ? terms.float_minimums[group]
                             : terms.minimum_scale * static_cast<float>(terms.minimums[group]);
  }
};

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
  // multiple of kSpanWeights; `count` is whole blocks, at most one span. A grouped format has no
  // writer, and reads terms only from rows that are whole slices.
  Coding coding{};
  Terms (*reader)(const Format& format, const uint8_t* row, int64_t first, int count) = nullptr;
  void (*write_terms)(const Terms& terms, int64_t first, int count, uint8_t* row) = nullptr;

  // Of a foreign format, only the sizes are known: see foreign.h.
  bool is_foreign = false;
  int foreign_header_bytes = 0;

  Terms read_terms(const uint8_t* row, int64_t first, int count) const {
    return reader(*this, row, first, count);
  }

  constexpr bool is_coded() const { return element == Element::kCoded; }
  constexpr bool is_grouped() const { return coding.is_grouped(); }
  // ik_llama.cpp numbers its own from 128.
  constexpr bool is_in_llama_cpp() const { return gguf_id < 128; }
  constexpr bool fits(int64_t row_weights) const {
    return is_grouped() || row_weights % block_weights == 0;
  }
  // Whether kernels can take such rows as they are.
  constexpr bool has_whole_slices(int64_t row_weights) const {
    return !is_grouped() ||
           (row_weights % kSliceWeights == 0 && block_weights % kSliceWeights == 0);
  }
  constexpr int group_header_bytes() const {
    return element_bytes(coding.scale_type) + (coding.has_zeros ? 1 : 0);
  }
  constexpr int row_header_bytes() const {
    return coding.scale_kind == ScaleKind::kFloatPerRow ? int{sizeof(float)} : foreign_header_bytes;
  }
  constexpr int64_t row_bytes(int64_t row_weights) const {
    const int64_t rest = is_grouped() ? row_weights % block_weights : 0;
    return row_header_bytes() + row_weights / block_weights * block_bytes +
           (rest == 0 ? 0 : group_header_bytes() + (rest * coding.code_bits + 7) / 8);
  }
};

// The number of weights in the span that starts at `first`.
constexpr int span_weights(int64_t row_weights, int64_t first) {
  return static_cast<int>(std::min<int64_t>(kSpanWeights, row_weights - first));
}

// Without the grouped ones, which the functions below do find.
std::span<const Format> all_formats();

// Null if there is none. Names ignore case.
const Format* find_format(uint32_t gguf_id);
const Format* find_format(std::string_view name);

// Refuses an unknown name, listing the known ones.
const Format& format_named(std::string_view name);

}  // namespace tileq
