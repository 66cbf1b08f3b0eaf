#pragma once

#include "quants/block_io.h"
#include "quants/formats/mxfp4.h"

namespace tileq::formats {

// 4.5 bits: MXFP4's levels, under an 8-bit float for each 16 weights.
struct Nvfp4 {
  static constexpr Identity kIdentity{
      .name = "NVFP4", .gguf_id = 40, .file_type = 39, .fallback = "Q8_0"};
  static constexpr Coding kCoding{Codes{4}, LevelTable{Mxfp4::kLevels}, E4m3Scales{}};
  static constexpr int kBlockWeights = 64;

  struct Block {
    uint8_t scales[4];
    uint8_t codes[32];
  };
  static_assert(sizeof(Block) == 36);

  static void map(auto io, auto& block, auto& terms, size_t index) {
    for (size_t g = 0; g < 4; ++g) io.e4m3(block.scales[g], terms.float_scales[4 * index + g]);
    io.sign_magnitudes(Plane<4, 8>{}, block.codes, &terms.codes[kBlockWeights * index]);
  }
};

}  // namespace tileq::formats
