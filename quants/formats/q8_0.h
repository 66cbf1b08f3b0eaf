#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 8.5 bits: weight = scale * a signed byte.
struct Q8_0 {
  static constexpr Identity kIdentity{
      .name = "Q8_0", .gguf_id = 8, .file_type = 7, .fallback = "F16"};
  static constexpr Coding kCoding{Codes{8}, UniformLevels{.zero_code = 128}, HalfScales{}};
  static constexpr EncoderLimits kEncoderLimits{.first_code = 1};

  struct Block {
    Half scale;
    uint8_t values[32];
  };
  static_assert(sizeof(Block) == 34);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.signed_bytes(block.values, codes);
  }
};

}  // namespace tileq::formats
