// The formats that imported checkpoints land in. Their group size and type of scale vary by tensor,
// so they are made on demand and are not in the list. A row, of any length, is a series of blocks:
//
//   block:  scale  [zero point, one byte]  codes, from the lowest bit up, padded to a byte
//
// The last block of a row may be short.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quants/format.h"

namespace tileq {

// The id of each is also a field of the GGUF id.
enum class Alphabet { kUniform2, kUniform3, kUniform4, kUniform8, kNf4, kFp4 };

inline constexpr int kWholeRow = 1 << 24;

struct Grouping {
  Alphabet alphabet = Alphabet::kUniform4;
  int group_weights = kWholeRow;
  Element scale_type = Element::kFloat16;
  bool has_zeros = false;  // Only for uniform codes, whose zero point is otherwise the middle one.
};

// Null unless it is a valid id, or a name such as GPTQ4_G128_Z. The formats live for ever, and
// there is one of each.
const Format* find_grouped_format(uint32_t gguf_id);
const Format* find_grouped_format(std::string_view name);
const Format& grouped_format(const Grouping& grouping);

Grouping grouping_of(const Format& format);
// Refuses a width that there is none for.
Alphabet uniform_alphabet(int64_t bits);

// One row's terms. `zeros` is ignored unless the format has them.
struct GroupedRow {
  GroupedRow(const Format& format, int64_t row_weights);

  void read(const Format& format, const uint8_t* row);
  // The scales must be exact in the format's type.
  void write(const Format& format, uint8_t* row) const;

  void decode(const Format& format, std::span<float> out) const;
  // Scales each group to its extremes, and rounds. It serves benchmarks and checks.
  void round(const Format& format, std::span<const float> weights);

  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<uint8_t> zeros;
};

// Fields of 2, 3, 4 or 8 bits, from the lowest bit up, to and from a byte each.
void unpack_fields(const uint8_t* bytes, int bits, std::span<uint8_t> fields);
void pack_fields(std::span<const uint8_t> fields, int bits, uint8_t* bytes);

}  // namespace tileq
