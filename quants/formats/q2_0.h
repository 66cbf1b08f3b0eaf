#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 2.25 bits: weight = scale * (code - 1), in blocks of 64.
struct Q2_0 {
  static constexpr Identity kIdentity{
      .name = "Q2_0", .gguf_id = 42, .file_type = 41, .fallback = "Q4_0"};
  static constexpr Coding kCoding{Codes{2}, UniformLevels{.zero_code = 1},
                                  FloatScales{.weights = 64}};

  struct Block {
    Half scale;
    uint8_t codes[16];
  };
  static_assert(sizeof(Block) == 18);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.plane(Plane<2, 1>{}, block.codes, codes);
  }
};

}  // namespace tileq::formats
