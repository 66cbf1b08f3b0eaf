#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 5.5 bits: groups of 16 with 6-bit scales, each free to shift the 32 levels by 2.
struct Iq5K {
  static constexpr int8_t kLevels[32] = {-126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36,
                                         -30,  -24,  -18,  -12, -6,  -1,  5,   11,  17,  23,  29,
                                         36,   43,   51,   59,  68,  77,  87,  97,  109, 121};
  static constexpr Identity kIdentity{
      .name = "IQ5_K", .gguf_id = 140, .file_type = 141, .fallback = "Q6_0"};
  static constexpr Coding kCoding{Codes{5}, LevelTable{kLevels},
                                  SpanScales{{.group_weights = 16, .first = -32, .count = 64}},
                                  GroupShift{2}};

  struct Block {
    Half scale;
    uint8_t shifted[2];
    uint8_t scales_high[4];
    uint8_t scales_low[8];
    uint8_t low[128];
    uint8_t high[32];
  };
  static_assert(sizeof(Block) == 176);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<1, 1>{}, block.shifted, terms.shifted.data());
    io.plane(Plane<4, 1>{}, block.scales_low, terms.scale_codes.data());
    io.plane(Plane<2, 1, 4>{}, block.scales_high, terms.scale_codes.data());
    io.plane(Plane<4, 32>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 32, 4>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
