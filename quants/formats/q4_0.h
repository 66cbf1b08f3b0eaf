#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 4.5 bits: weight = scale * (code - 8).
struct Q4_0 {
  static constexpr Identity kIdentity{
      .name = "Q4_0", .gguf_id = 2, .file_type = 2, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{4}, UniformLevels{.zero_code = 8}, HalfScales{}};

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
