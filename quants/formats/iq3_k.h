#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 3.4375 bits: groups of 16 with odd 5-bit scales, each free to shift the 8 levels by 4.
struct Iq3K {
  static constexpr int8_t kLevels[8] = {-63, -40, -23, -10, 1, 13, 28, 47};
  static constexpr Identity kIdentity{
      .name = "IQ3_K", .gguf_id = 138, .file_type = 139, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{3}, LevelTable{kLevels},
      SpanScales{{.group_weights = 16, .first = -31, .step = 2, .count = 32}}, GroupShift{4}};

  struct Block {
    Half scale;
    uint8_t shifted[2];
    uint8_t scale_signs[2];
    uint8_t scale_sizes[8];
    uint8_t low[64];
    uint8_t high[32];
  };
  static_assert(sizeof(Block) == 110);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<1, 1>{}, block.shifted, terms.shifted.data());
    io.signed_nibbles(block.scale_signs, block.scale_sizes, terms.scale_codes.data());
    io.plane(Plane<2, 32>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 32, 2>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
