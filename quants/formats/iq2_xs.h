#pragma once

#include "quants/block_io.h"
#include "quants/formats/codebooks.h"

namespace tileq::formats {

// 2.3125 bits: one of 512 codewords and seven signs for each 8 weights, and groups of 16 with odd
// 4-bit scales.
struct Iq2Xs {
  static constexpr Identity kIdentity{
      .name = "IQ2_XS", .gguf_id = 17, .file_type = 20, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 9, .weights = 8, .signs = Signs::kEven}, kIq2XsBook,
      SpanScales{{.group_weights = 16, .first = 1, .step = 2, .count = 16, .unit = 0.125F}}};

  struct Block {
    Half scale;
    Word16 octets[32];
    uint8_t scales[8];
  };
  static_assert(sizeof(Block) == 74);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 1>{}, block.scales, terms.scale_codes.data());
    for (int i = 0; i < 32; ++i) {
      io.field(8, block.octets[i][0], 0, terms.codes[i], 0);
      io.field(1, block.octets[i][1], 0, terms.codes[Terms::kHighBytes + i], 0);
      io.even_signs(block.octets[i][1], 1, terms.signs[i]);
    }
  }
};

}  // namespace tileq::formats
