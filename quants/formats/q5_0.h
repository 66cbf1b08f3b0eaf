#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 5.5 bits: weight = scale * (code - 16).
struct Q5_0 {
  static constexpr Identity kIdentity{
      .name = "Q5_0", .gguf_id = 6, .file_type = 8, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{5}, UniformLevels{.zero_code = 16}, HalfScales{}};

  struct Block {
    Half scale;
    uint8_t high[4];
    uint8_t low[16];
  };
  static_assert(sizeof(Block) == 22);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.plane(Plane<4, 16>{}, block.low, codes);
    io.plane(Plane<1, 1, 4>{}, block.high, codes);
  }
};

}  // namespace tileq::formats
