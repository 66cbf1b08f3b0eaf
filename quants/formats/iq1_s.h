#pragma once

#include "quants/block_io.h"
#include "quants/formats/codebooks.h"

namespace tileq::formats {

// 1.5625 bits: one of 2048 codewords for each 8 weights, and groups of 32 with odd 3-bit scales,
// each free to shift the levels by 2.
struct Iq1S {
  static constexpr Identity kIdentity{
      .name = "IQ1_S", .gguf_id = 19, .file_type = 24, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 11, .weights = 8}, kIq1Book,
      SpanScales{{.group_weights = 32, .first = 1, .step = 2, .count = 8, .unit = 0.125F}},
      GroupShift{2}};

  struct Block {
    Half scale;
    uint8_t low[32];
    Word16 groups[8];
  };
  static_assert(sizeof(Block) == 50);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.bytes(block.low, terms.codes.data());
    for (size_t g = 0; g < 8; ++g) map_group(io, block.groups[g], terms, g);
  }

  static void map_group(auto io, auto& word, auto& terms, size_t g) {
    for (int i = 0; i < 4; ++i)
      io.field(3, word, 3 * i, terms.codes[Terms::kHighBytes + 4 * g + i], 0);
    io.field(3, word, 12, terms.scale_codes[g], 0);
    io.cleared_bit(word, 15, terms.shifted[g]);
  }
};

}  // namespace tileq::formats
