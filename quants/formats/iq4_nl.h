#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 4.5 bits: Q4_0's bytes, with levels that lie closer together near zero.
struct Iq4Nl {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  static constexpr Identity kIdentity{
      .name = "IQ4_NL", .gguf_id = 20, .file_type = 25, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{4}, LevelTable{kLevels}, HalfScales{}};

  struct Block {
    Half scale;
    uint8_t codes[16];
  };
  static_assert(sizeof(Block) == 18);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.plane(Plane<4, 16>{}, block.codes, codes);
  }
};

}  // namespace tileq::formats
