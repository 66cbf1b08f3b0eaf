#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq5_k.h"

namespace tileq::formats {

// 5.25 bits and one fp32 in front of each row: groups of 32 with odd scales, each free to shift
// IQ5_K's levels by 2.
struct Iq5Ks {
  static constexpr Identity kIdentity{
      .name = "IQ5_KS", .gguf_id = 152, .file_type = 150, .fallback = "Q5_0"};
  static constexpr Coding kCoding{
      Codes{5}, LevelTable{Iq5K::kLevels},
      RowScales{{.group_weights = 32, .first = -127, .step = 2, .count = 128}}, GroupShift{2}};

  struct Block {
    uint8_t groups[8];
    uint8_t low[128];
    uint8_t high[32];
  };
  static_assert(sizeof(Block) == 168);

  static void map(auto io, auto& block, auto& terms) {
    for (int g = 0; g < 8; ++g) {
      io.field(1, block.groups[g], 0, terms.shifted[g], 0);
      io.field(7, block.groups[g], 1, terms.scale_codes[g], 0);
    }
    io.plane(Plane<4, 32>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 32, 4>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
