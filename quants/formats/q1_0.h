#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 1.125 bits: each weight is its block's scale, negated unless its bit is set.
struct Q1_0 {
  static constexpr Identity kIdentity{
      .name = "Q1_0", .gguf_id = 41, .file_type = 40, .fallback = "Q8_0"};
  static constexpr Coding kCoding{Codes{1}, UniformLevels{.zero_code = 1, .step = 2},
                                  FloatScales{.weights = 128}};

  struct Block {
    Half scale;
    uint8_t codes[16];
  };
  static_assert(sizeof(Block) == 18);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.plane(Plane<1, 1>{}, block.codes, codes);
  }
};

}  // namespace tileq::formats
