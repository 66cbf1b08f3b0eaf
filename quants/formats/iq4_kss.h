#pragma once

#include "quants/block_io.h"
#include "quants/formats/iq4_ks.h"

namespace tileq::formats {

// 4 bits and one fp32 in front of each row: IQ4_KS, in which each two bytes of codes have even
// parity. The bit that this frees holds an eighth of the group's byte.
struct Iq4Kss {
  static constexpr Identity kIdentity{
      .name = "IQ4_KSS", .gguf_id = 146, .file_type = 148, .fallback = "IQ4_NL"};
  static constexpr Coding kCoding{Iq4Ks::kCoding};
  static constexpr EncoderLimits kEncoderLimits{.rule = CodeRule::kEvenFours};

  struct Block {
    uint16_t words[64];
  };
  static_assert(sizeof(Block) == 128);

  static void map(BlockReader io, const Block& block, Terms& terms) {
    Iq4Ks::Block plain{};
    for (size_t i = 0; i < 64; ++i) store_as(&plain.codes[2 * i], to_even_parity(block.words[i]));
    for (int i = 0; i < 64; ++i) plain.groups[i / 8] |= (block.words[i] & 1) << (i % 8);
    Iq4Ks::map(io, plain, terms);
  }

  static void map(BlockWriter io, Block& block, const Terms& terms) {
    Iq4Ks::Block plain{};
    Iq4Ks::map(io, plain, terms);
    for (size_t i = 0; i < 64; ++i) {
      block.words[i] = from_even_parity(load_as<uint16_t>(&plain.codes[2 * i])) |
                       (plain.groups[i / 8] >> (i % 8) & 1);
    }
  }
};

}  // namespace tileq::formats
