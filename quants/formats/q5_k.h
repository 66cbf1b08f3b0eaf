#pragma once

#include "quants/block_io.h"
#include "quants/formats/q4_k.h"

namespace tileq::formats {

// 5.5 bits: Q4_K with a fifth bit to each code.
struct Q5K {
  static constexpr Identity kIdentity{
      .name = "Q5_K", .gguf_id = 13, .file_type = 16, .fallback = "Q6_0"};
  static constexpr Coding kCoding{Codes{5}, UniformLevels{},
                                  SpanScales{{.group_weights = 32, .first = 0, .count = 64}},
                                  IntegerMinimums{.largest = 63}};

  struct Block {
    Q4K::Scales scales;
    uint8_t high[32];
    uint8_t low[128];
  };
  static_assert(sizeof(Block) == 176);

  static void map(auto io, auto& block, auto& terms) {
    Q4K::map_scales(io, block.scales, terms);
    io.plane(Plane<4, 32>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 32, 4>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
