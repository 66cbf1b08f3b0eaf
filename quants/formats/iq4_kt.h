#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 4 bits and one fp32 in front of each row: a 16-bit seed for each 4 weights, and groups of 32 with
// 7-bit scales. A group's seeds share their highest bit.
struct Iq4Kt {
  static constexpr Identity kIdentity{
      .name = "IQ4_KT", .gguf_id = 155, .file_type = 153, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{.bits = 16, .weights = 4}, Trellis{},
                                  RowScales{{.group_weights = 32, .first = -64, .count = 128}}};
  static constexpr EncoderLimits kEncoderLimits{.rule = CodeRule::kSharedTopBit};

  struct Block {
    Word32 groups[8];
    uint8_t low[64];
    uint8_t middle[32];
  };
  static_assert(sizeof(Block) == 128);

  static void map(auto io, auto& block, auto& terms) {
    io.bytes(block.low, terms.codes.data());
    io.plane(Plane<4, 32>{}, block.middle, &terms.codes[Terms::kHighBytes]);
    for (int g = 0; g < 8; ++g) {
      io.field(7, block.groups[g], 1, terms.scale_codes[g], 0);
      for (int i = 0; i < 8; ++i) {
        auto& high = terms.codes[Terms::kHighBytes + 8 * g + i];
        io.field(3, block.groups[g], 8 + 3 * i, high, 4);
        io.field(1, block.groups[g], 0, high, 7);
      }
    }
  }
};

}  // namespace tileq::formats
