#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq4_nl.h"

namespace tileq::formats {

// 2.125 bits and one fp32 in front of each row: a 16-bit seed for each 8 weights, and groups of 32
// whose scales are IQ4_NL's levels. The unit is that of ik_llama.cpp's products.
struct Iq2Kt {
  static constexpr Identity kIdentity{
      .name = "IQ2_KT", .gguf_id = 153, .file_type = 151, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{.bits = 16, .weights = 8}, Trellis{},
                                  RowScales{IntegerScales::tabled(32, Iq4Nl::kLevels, 1.05F)}};

  struct Block {
    uint8_t scales[4];
    Word16 seeds[32];
  };
  static_assert(sizeof(Block) == 68);

  static void map(auto io, auto& block, auto& terms) {
    io.plane(Plane<4, 4>{}, block.scales, terms.scale_codes.data());
    for (int i = 0; i < 32; ++i) {
      io.field(8, block.seeds[i][0], 0, terms.codes[i], 0);
      io.field(8, block.seeds[i][1], 0, terms.codes[Terms::kHighBytes + i], 0);
    }
  }
};

}  // namespace tileq::formats
