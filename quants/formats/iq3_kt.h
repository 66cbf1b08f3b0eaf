#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq2_kt.h"

namespace tileq::formats {

// 3.125 bits and one fp32 in front of each row: IQ2_KT's seeds give the sizes, each weight has a
// sign, and groups of 32 have 4-bit scales. The unit is that of ik_llama.cpp's products on x86.
struct Iq3Kt {
  static constexpr Identity kIdentity{
      .name = "IQ3_KT", .gguf_id = 154, .file_type = 152, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Codes{.bits = 16, .weights = 8, .signs = Signs::kFree}, Trellis{},
                                  RowScales{{.group_weights = 32, .count = 16, .unit = 1.01F}}};

  struct Block {
    Iq2Kt::Block sizes;
    uint8_t signs[32];
  };
  static_assert(sizeof(Block) == 100);

  static void map(auto io, auto& block, auto& terms) {
    Iq2Kt::map(io, block.sizes, terms);
    io.sign_plane(block.signs, terms.signs.data());
  }
};

}  // namespace tileq::formats
