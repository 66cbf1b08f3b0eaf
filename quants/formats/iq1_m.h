#pragma once

#include "quants/block_io.h"
#include "quants/formats/codebooks.h"

namespace tileq::formats {

// 1.75 bits: IQ1_S's codewords, each free to shift its levels by 2, in groups of 16 with odd 3-bit
// scales.
struct Iq1M {
  static constexpr Identity kIdentity{
      .name = "IQ1_M", .gguf_id = 29, .file_type = 31, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 11, .weights = 8}, kIq1Book,
      SpanScales{{.group_weights = 16, .first = 1, .step = 2, .count = 8, .unit = 0.125F}},
      OctetShift{2}};

  struct Block {
    uint8_t low[32];
    uint8_t high[16];
    Word16 scales[4];
  };
  static_assert(sizeof(Block) == 56);

  static void map(auto io, auto& block, auto& terms) {
    io.scattered_half(block.scales, terms.scale);
    io.bytes(block.low, terms.codes.data());
    for (int g = 0; g < 16; ++g) {
      io.field(3, block.scales[g / 4], 3 * (g % 4), terms.scale_codes[g], 0);
      map_group(io, block.high[g], terms, g);
    }
  }

  static void map_group(auto io, auto& byte, auto& terms, size_t g) {
    for (int i = 0; i < 2; ++i) {
      io.field(3, byte, 4 * i, terms.codes[Terms::kHighBytes + 2 * g + i], 0);
      io.cleared_bit(byte, 4 * i + 3, terms.shifted[2 * g + i]);
    }
  }
};

}  // namespace tileq::formats
