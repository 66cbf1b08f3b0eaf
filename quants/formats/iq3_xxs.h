#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq2_xxs.h"

namespace tileq::formats {

// 3.0625 bits: one of 256 codewords for each 4 weights, with IQ2_XXS's signs and scales.
struct Iq3Xxs {
  static constexpr Identity kIdentity{
      .name = "IQ3_XXS", .gguf_id = 18, .file_type = 23, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 8, .weights = 4, .signs = Signs::kEven}, kIq3XxsBook,
      SpanScales{{.group_weights = 32, .first = 1, .step = 2, .count = 16, .unit = 0.25F}}};

  struct Block {
    Half scale;
    uint8_t codes[64];
    Word32 groups[8];
  };
  static_assert(sizeof(Block) == 98);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.bytes(block.codes, terms.codes.data());
    for (size_t g = 0; g < 8; ++g) Iq2Xxs::map_signs_and_scale(io, block.groups[g], terms, g);
  }
};

}  // namespace tileq::formats
