#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 4.5 bits: groups of 32 with 6-bit scales and minimums, and levels 0 to 15.
struct Q4K {
  static constexpr Identity kIdentity{
      .name = "Q4_K", .gguf_id = 12, .file_type = 14, .fallback = "Q5_0"};
  static constexpr Coding kCoding{Codes{4}, UniformLevels{},
                                  SpanScales{{.group_weights = 32, .first = 0, .count = 64}},
                                  IntegerMinimums{.largest = 63}};

  struct Scales {
    Half scale;
    Half minimum_scale;
    uint8_t scales[4];
    uint8_t minimums[4];
    uint8_t nibbles[4];
  };
  struct Block {
    Scales scales;
    uint8_t codes[128];
  };
  static_assert(sizeof(Block) == 144);

  static void map_scales(auto io, auto& stored, auto& terms) {
    io.half(stored.scale, terms.scale);
    io.half(stored.minimum_scale, terms.minimum_scale);
    // Groups 4 to 7 keep their low bits in nibbles, and their top two above groups 0 to 3.
    for (int g = 0; g < 4; ++g) {
      io.field(6, stored.scales[g], 0, terms.scale_codes[g], 0);
      io.field(2, stored.scales[g], 6, terms.scale_codes[g + 4], 4);
      io.field(4, stored.nibbles[g], 0, terms.scale_codes[g + 4], 0);
      io.field(6, stored.minimums[g], 0, terms.minimums[g], 0);
      io.field(2, stored.minimums[g], 6, terms.minimums[g + 4], 4);
      io.field(4, stored.nibbles[g], 4, terms.minimums[g + 4], 0);
    }
  }

  static void map(auto io, auto& block, auto& terms) {
    map_scales(io, block.scales, terms);
    io.plane(Plane<4, 32>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats
