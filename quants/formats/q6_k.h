#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 6.5625 bits: groups of 16 with 8-bit scales, and levels -32 to 31.
struct Q6K {
  static constexpr Identity kIdentity{
      .name = "Q6_K", .gguf_id = 14, .file_type = 18, .fallback = "Q8_0"};
  static constexpr Coding kCoding{Codes{6}, UniformLevels{.zero_code = 32},
                                  SpanScales{{.group_weights = 16, .first = -128, .count = 256}}};

  struct Block {
    uint8_t low[128];
    uint8_t high[64];
    uint8_t scales[16];
    Half scale;
  };
  static_assert(sizeof(Block) == 210);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.signed_bytes(block.scales, terms.scale_codes.data());
    io.plane(Plane<4, 64>{}, block.low, terms.codes.data());
    io.plane(Plane<2, 32, 4>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
