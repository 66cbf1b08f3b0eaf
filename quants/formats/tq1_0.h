#pragma once

#include "quants/block_io.h"
#include "quants/formats/tq2_0.h"

namespace tileq::formats {

// 1.6875 bits: TQ2_0's numbers, with the codes in base 3. There is no code 3.
struct TQ1_0 {
  static constexpr Identity kIdentity{
      .name = "TQ1_0", .gguf_id = 34, .file_type = 36, .fallback = "Q4_0"};
  static constexpr Coding kCoding = TQ2_0::kCoding;
  static constexpr EncoderLimits kEncoderLimits = TQ2_0::kEncoderLimits;

  struct Block {
    uint8_t first[32];
    uint8_t middle[16];
    uint8_t last[4];
    Half scale;
  };
  static_assert(sizeof(Block) == 54);

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    io.trits(5, block.first, codes);
    io.trits(5, block.middle, codes + 160);
    io.trits(4, block.last, codes + 240);
  }
};

}  // namespace tileq::formats
