// The one description of a weight format: its name, its sizes, its Coding, and the functions that
// move a span's Terms in and out of its bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "quants/coding.h"

namespace tileq {

// A rule among a group's codes, by which a format saves bits. Terms hold the codes in full.
enum class CodeRule {
  kNone,
  kEvenFours,     // Codes 2i, 2i + 1, 2i + 16 and 2i + 17 have an even number of bits set.
  kSharedTopBit,  // They all have the same highest bit.
};

// What the encoder must keep to. It avoids codes beyond these, because the format's first encoder
// never wrote them and other engines' kernels may count on that.
struct EncoderLimits {
  int first_code = 0;
  int last_code = 255;
  int first_scale_code = 0;
  CodeRule rule = CodeRule::kNone;
};

struct Interleaving;

// An inner format's id is this, plus that of its interleaved format.
inline constexpr uint32_t kInnerIds = 1 << 16;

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
  EncoderLimits encoder_limits{};

  // Of a format that mixes the bytes of several rows: see interleaved.h.
  const Interleaving* interleaving = nullptr;

  // Of a foreign format, only the sizes are known: see foreign.h.
  bool is_foreign = false;
  int foreign_header_bytes = 0;

  Terms read_terms(const uint8_t* row, int64_t first, int count) const {
    return reader(*this, row, first, count);
  }

  constexpr bool is_coded() const { return element == Element::kCoded; }
  // Whether its weights are too coarse to stand for the originals.
  constexpr bool is_quantized() const { return is_coded() || element == Element::kFloat8; }
  constexpr bool is_grouped() const { return coding.has<FloatScales>() && write_terms == nullptr; }
  // Whether it is meant for models that were trained for it. Others have less error in another
  // format of its size, so only a user chooses it.
  constexpr bool needs_training() const {
    return element == Element::kFloat8 || coding.has<PowerScales>() || coding.has<E4m3Scales>() ||
           (coding.has<FloatScales>() && !is_grouped());
  }
  constexpr bool is_interleaved() const { return interleaving != nullptr; }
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
    return element_bytes(coding.get<FloatScales>().type) + (coding.has<ZeroPoints>() ? 1 : 0);
  }
  constexpr int row_header_bytes() const {
    return coding.has<RowScales>() ? element_bytes(coding.get<RowScales>().type)
                                   : foreign_header_bytes;
  }
  constexpr int64_t row_bytes(int64_t row_weights) const {
    const int64_t rest = is_grouped() ? row_weights % block_weights : 0;
    return row_header_bytes() + row_weights / block_weights * block_bytes +
           (rest == 0 ? 0 : group_header_bytes() + (rest * coding.code_bits() + 7) / 8);
  }
};

// The number of weights in the span that starts at `first`.
constexpr int span_weights(int64_t row_weights, int64_t first) {
  return static_cast<int>(std::min<int64_t>(kSpanWeights, row_weights - first));
}

// Without the grouped ones, which the functions below do find.
std::span<const Format> all_formats();

// The rows of interleaved formats that have no plain twin. Backends take them, but no file holds
// them, and the functions below do not find them.
std::span<const Format> inner_formats();

// Null if there is none. Names ignore case.
const Format* find_format(uint32_t gguf_id);
const Format* find_format(std::string_view name);

// Refuses an unknown name, listing the known ones.
const Format& format_named(std::string_view name);

}  // namespace tileq
