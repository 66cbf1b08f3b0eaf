#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq4_nl.h"

namespace tileq::formats {

// 4.25 bits and one fp32 in front of each row: groups of 32 with odd scales, each free to shift
// IQ4_NL's levels by 4.
struct Iq4Ks {
  static constexpr Identity kIdentity{
      .name = "IQ4_KS", .gguf_id = 144, .file_type = 145, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{4}, LevelTable{Iq4Nl::kLevels},
      RowScales{{.group_weights = 32, .first = -127, .step = 2, .count = 128}}, GroupShift{4}};

  struct Block {
    uint8_t groups[8];
    uint8_t codes[128];
  };
  static_assert(sizeof(Block) == 136);

  static void map(auto io, auto& block, auto& terms) {
    for (int g = 0; g < 8; ++g) {
      io.field(1, block.groups[g], 0, terms.shifted[g], 0);
      io.field(7, block.groups[g], 1, terms.scale_codes[g], 0);
    }
    io.plane(Plane<4, 16>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats
