#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 2.0625 bits: weight = scale * (code - 1), for ternary weights.
struct TQ2_0 {
  static constexpr Identity kIdentity{
      .name = "TQ2_0", .gguf_id = 35, .file_type = 37, .fallback = "Q4_0"};
  static constexpr Coding kCoding{Codes{2}, UniformLevels{.zero_code = 1},
                                  FloatScales{.weights = 256}};
  static constexpr EncoderLimits kEncoderLimits{.last_code = 2};

  struct Block {
    uint8_t codes[64];
    Half scale;
  };
  static_assert(sizeof(Block) == 66);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.plane(Plane<2, 32>{}, block.codes, codes);
  }
};

}  // namespace tileq::formats
