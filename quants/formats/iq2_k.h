#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 2.375 bits: groups of 16 with 4-bit scales, each free to shift the 4 levels by 5.
struct Iq2K {
  static constexpr int8_t kLevels[4] = {-31, -13, 1, 17};
  static constexpr Identity kIdentity{
      .name = "IQ2_K", .gguf_id = 137, .file_type = 138, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{2}, LevelTable{kLevels},
                                  SpanScales{{.group_weights = 16, .first = -8, .count = 16}},
                                  GroupShift{5}};

  struct Block {
    Half scale;
    uint8_t shifted[2];
    uint8_t scales[8];
    uint8_t codes[64];
  };
  static_assert(sizeof(Block) == 76);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<1, 1>{}, block.shifted, terms.shifted.data());
    io.plane(Plane<4, 1>{}, block.scales, terms.scale_codes.data());
    io.plane(Plane<2, 32>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats
