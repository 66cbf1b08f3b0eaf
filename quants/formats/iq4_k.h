#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq4_nl.h"

namespace tileq::formats {

// 4.5 bits: groups of 16 with 6-bit scales, each free to shift IQ4_NL's levels by 4.
struct Iq4K {
  static constexpr Identity kIdentity{
      .name = "IQ4_K", .gguf_id = 139, .file_type = 140, .fallback = "Q5_0"};
  static constexpr Coding kCoding{Codes{4}, LevelTable{Iq4Nl::kLevels},
                                  SpanScales{{.group_weights = 16, .first = -32, .count = 64}},
                                  GroupShift{4}};

  struct Block {
    Half scale;
    uint8_t shifted[2];
    uint8_t scales_high[4];
    uint8_t scales_low[8];
    uint8_t codes[128];
  };
  static_assert(sizeof(Block) == 144);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<1, 1>{}, block.shifted, terms.shifted.data());
    io.plane(Plane<4, 1>{}, block.scales_low, terms.scale_codes.data());
    io.plane(Plane<2, 1, 4>{}, block.scales_high, terms.scale_codes.data());
    io.plane(Plane<4, 16>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats
