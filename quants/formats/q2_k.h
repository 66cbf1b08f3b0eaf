#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 2.625 bits: groups of 16 with 4-bit scales and minimums, and levels 0 to 3.
struct Q2K {
  static constexpr Identity kIdentity{
      .name = "Q2_K", .gguf_id = 10, .file_type = 21, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{2}, UniformLevels{},
                                  SpanScales{{.group_weights = 16, .first = 0, .count = 16}},
                                  IntegerMinimums{.largest = 15}};

  struct Block {
    uint8_t groups[16];
    uint8_t codes[64];
    Half scale;
    Half minimum_scale;
  };
  static_assert(sizeof(Block) == 84);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.half(block.minimum_scale, terms.minimum_scale);
    for (int g = 0; g < 16; ++g) {
      io.field(4, block.groups[g], 0, terms.scale_codes[g], 0);
      io.field(4, block.groups[g], 4, terms.minimums[g], 0);
    }
    io.plane(Plane<2, 32>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats
