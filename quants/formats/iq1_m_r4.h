#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq1_m.h"

namespace tileq::formats {

// One row of IQ1_M_R4, which is 1.75 bits and one fp16 in front of each row: IQ1_M's groups with
// 4-bit scales, in blocks of 32.
struct Iq1MR4 {
  static constexpr Identity kIdentity{
      .name = "IQ1_M_R4", .gguf_id = kInnerIds + 229, .file_type = 231, .fallback = "F16"};
  static constexpr Coding kCoding{
      Codes{.bits = 11, .weights = 8}, kIq1Book,
      RowScales{{.group_weights = 16, .count = 16, .unit = 0.125F}, Element::kFloat16},
      OctetShift{2}};
  static constexpr int kBlockWeights = 32;

  struct Block {
    uint8_t low[4];
    uint8_t high[2];
    uint8_t scales;
  };
  static_assert(sizeof(Block) == 7);

  static void map(auto io, auto& block, auto& terms, size_t slice) {
    io.bytes(block.low, &terms.codes[4 * slice]);
    for (int g = 0; g < 2; ++g) {
      io.field(4, block.scales, 4 * g, terms.scale_codes[2 * slice + g], 0);
      Iq1M::map_group(io, block.high[g], terms, 2 * slice + g);
    }
  }
};

}  // namespace tileq::formats
