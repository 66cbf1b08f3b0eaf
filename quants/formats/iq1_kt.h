#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq4_nl.h"

namespace tileq::formats {

// 1.75 bits and one fp32 in front of each row: a 13-bit seed for each 8 weights, and groups of 32
// whose scales are IQ4_NL's levels.
struct Iq1Kt {
  static constexpr Identity kIdentity{
      .name = "IQ1_KT", .gguf_id = 158, .file_type = 156, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{.bits = 13, .weights = 8}, Trellis{},
                                  RowScales{IntegerScales::tabled(32, Iq4Nl::kLevels)}};

  struct Block {
    uint8_t groups[8];
    uint8_t low[32];
    uint8_t middle[16];
  };
  static_assert(sizeof(Block) == 56);

  static void map(auto io, auto& block, auto& terms) {
    io.bytes(block.low, terms.codes.data());
    io.plane(Plane<4, 16>{}, block.middle, &terms.codes[Terms::kHighBytes]);
    for (int g = 0; g < 8; ++g) {
      io.field(4, block.groups[g], 0, terms.scale_codes[g], 0);
      for (int i = 0; i < 4; ++i)
        io.field(1, block.groups[g], 4 + i, terms.codes[Terms::kHighBytes + 4 * g + i], 4);
    }
  }
};

}  // namespace tileq::formats
