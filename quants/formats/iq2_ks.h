#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq2_k.h"

namespace tileq::formats {

// 2.1875 bits and one fp16 in front of each row: groups of 32 with 5-bit scales, each free to shift
// IQ2_K's levels by 5.
struct Iq2Ks {
  static constexpr Identity kIdentity{
      .name = "IQ2_KS", .gguf_id = 145, .file_type = 147, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{2}, LevelTable{Iq2K::kLevels},
      RowScales{{.group_weights = 32, .first = -16, .count = 32}, Element::kFloat16},
      GroupShift{5}};

  struct Block {
    uint8_t shifted[1];
    uint8_t scales_high[1];
    uint8_t scales_low[4];
    uint8_t codes[64];
  };
  static_assert(sizeof(Block) == 70);

  static void map(auto io, auto& block, auto& terms) {
    io.plane(Plane<1, 1>{}, block.shifted, terms.shifted.data());
    io.plane(Plane<4, 1>{}, block.scales_low, terms.scale_codes.data());
    io.plane(Plane<1, 1, 4>{}, block.scales_high, terms.scale_codes.data());
    io.plane(Plane<2, 32>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats
