#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq4_nl.h"

namespace tileq::formats {

// 4.25 bits: groups of 32 with 6-bit scales, and IQ4_NL's levels.
struct Iq4Xs {
  static constexpr Identity kIdentity{
      .name = "IQ4_XS", .gguf_id = 23, .file_type = 30, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{4}, LevelTable{Iq4Nl::kLevels},
                                  SpanScales{{.group_weights = 32, .first = -32, .count = 64}}};

  struct Block {
    Half scale;
    uint8_t scales_high[2];
    uint8_t scales_low[4];
    uint8_t codes[128];
  };
  static_assert(sizeof(Block) == 136);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 1>{}, block.scales_low, terms.scale_codes.data());
    io.plane(Plane<2, 1, 4>{}, block.scales_high, terms.scale_codes.data());
    io.plane(Plane<4, 16>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats
