#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 4.25 bits: the Open Compute Project's 4-bit floats, E2M1, under a power of two. The levels are
// those floats doubled, and the scale is halved to match. Zero has either sign.
struct Mxfp4 {
  static constexpr int8_t kLevels[16] = {-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12};
  static constexpr Identity kIdentity{
      .name = "MXFP4", .gguf_id = 39, .file_type = 38, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{4}, LevelTable{kLevels}, PowerScales{}};

  struct Block {
    uint8_t exponent;
    uint8_t codes[16];
  };
  static_assert(sizeof(Block) == 17);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.power(block.exponent, scale);
    io.sign_magnitudes(Plane<4, 16>{}, block.codes, codes);
  }
};

}  // namespace tileq::formats
