#pragma once

#include "quants/block_io.h"
#include "quants/formats/codebooks.h"

namespace tileq::formats {

// 3.4375 bits: one of 512 codewords for each 4 weights, a sign for each weight, and groups of 32
// with odd 4-bit scales.
struct Iq3S {
  static constexpr Identity kIdentity{
      .name = "IQ3_S", .gguf_id = 21, .file_type = 26, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 9, .weights = 4, .signs = Signs::kFree}, kIq3SBook,
      SpanScales{{.group_weights = 32, .first = 1, .step = 2, .count = 16}}};

  struct Block {
    Half scale;
    uint8_t low[64];
    uint8_t high[8];
    uint8_t signs[32];
    uint8_t scales[4];
  };
  static_assert(sizeof(Block) == 110);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 1>{}, block.scales, terms.scale_codes.data());
    io.bytes(block.low, terms.codes.data());
    io.plane(Plane<1, 1>{}, block.high, &terms.codes[Terms::kHighBytes]);
    io.bytes(block.signs, terms.signs.data());
  }
};

}  // namespace tileq::formats
