#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq3_k.h"

namespace tileq::formats {

// 2.6875 bits and one fp16 in front of each row: groups of 32 with 6-bit scales. A code names one
// of 32 pairs of IQ3_K's levels.
struct Iq2Kl {
  static constexpr uint16_t kPairs[32] = {0x200, 0x500, 0x001, 0x301, 0x501, 0x701, 0x102, 0x202,
                                          0x402, 0x502, 0x602, 0x003, 0x403, 0x503, 0x703, 0x204,
                                          0x304, 0x404, 0x504, 0x604, 0x105, 0x205, 0x305, 0x405,
                                          0x505, 0x006, 0x206, 0x406, 0x606, 0x706, 0x207, 0x507};
  static constexpr Identity kIdentity{
      .name = "IQ2_KL", .gguf_id = 157, .file_type = 155, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{
      Codes{.bits = 5, .weights = 2}, Codebook{Iq3K::kLevels, kPairs},
      RowScales{{.group_weights = 32, .first = -32, .count = 64}, Element::kFloat16}};

  struct Block {
    uint8_t scales_high[2];
    uint8_t scales_low[4];
    uint8_t low[64];
    uint8_t high[16];
  };
  static_assert(sizeof(Block) == 86);

  static void map(auto io, auto& block, auto& terms) {
    io.plane(Plane<4, 4>{}, block.scales_low, terms.scale_codes.data());
    io.plane(Plane<2, 1, 4>{}, block.scales_high, terms.scale_codes.data());
    io.plane(Plane<4, 16>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 16, 4>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
