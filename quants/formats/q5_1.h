#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 6 bits: weight = scale * code + offset.
struct Q5_1 {
  static constexpr Identity kIdentity{
      .name = "Q5_1", .gguf_id = 7, .file_type = 9, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{5}, UniformLevels{}, HalfScales{}, HalfMinimums{}};

  struct Block {
    Half scale;
    Half offset;
    uint8_t high[4];
    uint8_t low[16];
  };
  static_assert(sizeof(Block) == 24);

  static void map(auto io, auto& block, auto& scale, auto* codes, auto& minimum) {
    io.half(block.scale, scale);
    io.negated_half(block.offset, minimum);
    io.plane(Plane<4, 16>{}, block.low, codes);
    io.plane(Plane<1, 1, 4>{}, block.high, codes);
  }
};

}  // namespace tileq::formats
