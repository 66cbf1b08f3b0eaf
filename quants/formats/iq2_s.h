#pragma once

#include "quants/block_io.h"
#include "quants/formats/codebooks.h"

namespace tileq::formats {

// 2.5625 bits: one of 1024 codewords and eight signs for each 8 weights, and groups of 16 with odd
// 4-bit scales. The file type is IQ2_M's, since the preset named IQ2_S holds IQ2_XS.
struct Iq2S {
  static constexpr Identity kIdentity{
      .name = "IQ2_S", .gguf_id = 22, .file_type = 29, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 10, .weights = 8, .signs = Signs::kFree}, kIq2SBook,
      SpanScales{{.group_weights = 16, .first = 1, .step = 2, .count = 16, .unit = 0.125F}}};

  struct Block {
    Half scale;
    uint8_t low[32];
    uint8_t signs[32];
    uint8_t high[8];
    uint8_t scales[8];
  };
  static_assert(sizeof(Block) == 82);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 1>{}, block.scales, terms.scale_codes.data());
    io.bytes(block.low, terms.codes.data());
    io.plane(Plane<2, 1>{}, block.high, &terms.codes[Terms::kHighBytes]);
    io.bytes(block.signs, terms.signs.data());
  }
};

}  // namespace tileq::formats
