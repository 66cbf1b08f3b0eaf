#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 6.5 bits: weight = scale * (code - 32).
struct Q6_0 {
  static constexpr Identity kIdentity{
      .name = "Q6_0", .gguf_id = 133, .file_type = 135, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{6}, UniformLevels{.zero_code = 32}, HalfScales{}};

  struct Block {
    Half scale;
    uint8_t high[8];
    uint8_t low[16];
  };
  static_assert(sizeof(Block) == 26);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.plane(Plane<4, 16>{}, block.low, codes);
    // From the lowest bits up, byte i serves weights i, i + 16, i + 8 and i + 24.
    constexpr int kBitOfQuarter[] = {0, 4, 2, 6};
    for (int quarter = 0; quarter < 4; ++quarter) {
      for (int i = 0; i < 8; ++i)
        io.field(2, block.high[i], kBitOfQuarter[quarter], codes[8 * quarter + i], 4);
    }
  }
};

}  // namespace tileq::formats
