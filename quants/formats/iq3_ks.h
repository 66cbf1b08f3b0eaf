#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq3_k.h"

namespace tileq::formats {

// 3.1875 bits and one fp16 in front of each row: groups of 32 with 5-bit scales, each free to shift
// IQ3_K's levels by 4.
struct Iq3Ks {
  static constexpr Identity kIdentity{
      .name = "IQ3_KS", .gguf_id = 156, .file_type = 154, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{3}, LevelTable{Iq3K::kLevels},
      RowScales{{.group_weights = 32, .first = -16, .count = 32}, Element::kFloat16},
      GroupShift{4}};

  struct Block {
    uint8_t scales_high[1];
    uint8_t shifted[1];
    uint8_t scales_low[4];
    uint8_t low[64];
    uint8_t high[32];
  };
  static_assert(sizeof(Block) == 102);

  static void map(auto io, auto& block, auto& terms) {
    io.plane(Plane<1, 1>{}, block.shifted, terms.shifted.data());
    io.plane(Plane<4, 4>{}, block.scales_low, terms.scale_codes.data());
    io.plane(Plane<1, 1, 4>{}, block.scales_high, terms.scale_codes.data());
    io.plane(Plane<2, 32>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 32, 2>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
