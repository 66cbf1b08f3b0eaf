#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 5 bits: weight = scale * code + offset.
struct Q4_1 {
  static constexpr Identity kIdentity{
      .name = "Q4_1", .gguf_id = 3, .file_type = 3, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{4}, UniformLevels{}, HalfScales{}, HalfMinimums{}};

  struct Block {
    Half scale;
    Half offset;
    uint8_t codes[16];
  };
  static_assert(sizeof(Block) == 20);

  static void map(auto io, auto& block, auto& scale, auto* codes, auto& minimum) {
    io.half(block.scale, scale);
    io.negated_half(block.offset, minimum);
    io.plane(Plane<4, 16>{}, block.codes, codes);
  }
};

}  // namespace tileq::formats
