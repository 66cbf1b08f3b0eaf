#pragma once

#include "quants/block_io.h"

namespace tileq::formats {

// 6.625 bits: groups of 16 with 8-bit scales, each free to shift the 64 levels by 1.
// ik_llama.cpp multiplies with this table but decodes with a cubic, which is up to half a level
// away. Here the table holds everywhere.
struct Iq6K {
  static constexpr int8_t kLevels[64] = {
      -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
      -51,  -47,  -44,  -40,  -37,  -34, -31, -28, -25, -22, -19, -16, -13, -11, -8,  -5,
      -2,   0,    3,    6,    9,    12,  14,  17,  20,  23,  27,  30,  33,  36,  40,  44,
      47,   51,   55,   59,   63,   68,  72,  77,  82,  87,  92,  98,  103, 109, 115, 121};
  static constexpr Identity kIdentity{
      .name = "IQ6_K", .gguf_id = 141, .file_type = 142, .fallback = "Q8_0"};
  static constexpr Coding kCoding{Codes{6}, LevelTable{kLevels},
                                  SpanScales{{.group_weights = 16, .first = -128, .count = 256}},
                                  GroupShift{1}};
  static constexpr EncoderLimits kEncoderLimits{.first_scale_code = 1};

  struct Block {
    Half scale;
    uint8_t shifted[2];
    uint8_t scales[16];
    uint8_t low[128];
    uint8_t high[64];
  };
  static_assert(sizeof(Block) == 212);

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<1, 1>{}, block.shifted, terms.shifted.data());
    io.signed_bytes(block.scales, terms.scale_codes.data());
    io.plane(Plane<4, 32>{}, block.low, terms.codes.data());
    io.plane(Plane<2, 32, 4>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats
