#pragma once

#include "quants/block_io.h"
#include "quants/formats/codebooks.h"

namespace tileq::formats {

// 2.0625 bits: one of 256 codewords and seven signs for each 8 weights, and groups of 32 with odd
// 4-bit scales.
struct Iq2Xxs {
  static constexpr Identity kIdentity{
      .name = "IQ2_XXS", .gguf_id = 16, .file_type = 19, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 8, .weights = 8, .signs = Signs::kEven}, kIq2XxsBook,
      SpanScales{{.group_weights = 32, .first = 1, .step = 2, .count = 16, .unit = 0.125F}}};

  struct Block {
    Half scale;
    struct {
      uint8_t codes[4];
      Word32 rest;
    } groups[8];
  };
  static_assert(sizeof(Block) == 66);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    for (size_t g = 0; g < 8; ++g) {
      io.bytes(block.groups[g].codes, &terms.codes[4 * g]);
      map_signs_and_scale(io, block.groups[g].rest, terms, g);
    }
  }

  static void map_signs_and_scale(auto io, auto& word, auto& terms, size_t g) {
    for (int i = 0; i < 4; ++i) io.even_signs(word, 7 * i, terms.signs[4 * g + i]);
    io.field(4, word, 28, terms.scale_codes[g], 0);
  }
};

}  // namespace tileq::formats
