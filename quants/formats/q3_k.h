#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 3.4375 bits: groups of 16 with 6-bit scales, and levels -4 to 3.
struct Q3K {
  static constexpr Identity kIdentity{
      .name = "Q3_K", .gguf_id = 11, .file_type = 11, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{3}, UniformLevels{.zero_code = 4},
                                  SpanScales{{.group_weights = 16, .first = -32, .count = 64}}};

  struct Block {
    uint8_t high[32];
    uint8_t low[64];
    uint8_t scales_low[8];
    uint8_t scales_high[4];
    Half scale;
  };
  static_assert(sizeof(Block) == 110);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 8>{}, block.scales_low, terms.scale_codes.data());
    io.plane(Plane<2, 4, 4>{}, block.scales_high, terms.scale_codes.data());
    io.plane(Plane<2, 32>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 32, 2>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
