#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq1_s.h"

namespace tileq::formats {

// One row of IQ1_S_R4, which is 1.5 bits and one fp16 in front of each row: IQ1_S's groups, as
// blocks of their own.
struct Iq1SR4 {
  static constexpr Identity kIdentity{
      .name = "IQ1_S_R4", .gguf_id = kInnerIds + 219, .file_type = 224, .fallback = "F16"};
  static constexpr Coding kCoding{
      Codes{.bits = 11, .weights = 8}, kIq1Book,
      RowScales{{.group_weights = 32, .first = 1, .step = 2, .count = 8, .unit = 0.125F},
                Element::kFloat16},
      GroupShift{2}};
  static constexpr int kBlockWeights = 32;

  struct Block {
    uint8_t low[4];
    Word16 group;
  };
  static_assert(sizeof(Block) == 6);

  static void map(auto io, auto& block, auto& terms, size_t slice) {
    io.bytes(block.low, &terms.codes[4 * slice]);
    Iq1S::map_group(io, block.group, terms, slice);
  }
};

}  // namespace tileq::formats
