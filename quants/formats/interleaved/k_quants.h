// The interleaved forms of the K-quants and IQ4_XS.
#pragma once

#include "quants/formats/interleaved/planes.h"
#include "quants/formats/iq4_xs.h"
#include "quants/formats/q2_k.h"
#include "quants/formats/q3_k.h"
#include "quants/formats/q4_k.h"
#include "quants/formats/q5_k.h"
#include "quants/formats/q6_k.h"

namespace tileq::formats::interleaved {

struct Q2KR4 {
  using Plain = Q2K;
  static constexpr Identity kIdentity{.name = "Q2_K_R4", .gguf_id = 210, .file_type = 210};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{4, 2}, {16, 1}, {64, 4}};

  struct Block {
    Half scale;
    Half minimum_scale;
    uint8_t groups[16];
    uint8_t codes[64];
  };

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.half(block.minimum_scale, terms.minimum_scale);
    for (int g = 0; g < 16; ++g) {
      io.field(4, block.groups[g], 0, terms.scale_codes[g], 0);
      io.field(4, block.groups[g], 4, terms.minimums[g], 0);
    }
    io.plane(Plane<2, 4>{}, block.codes, terms.codes.data());
  }
};

struct Q3KR4 {
  using Plain = Q3K;
  static constexpr Identity kIdentity{.name = "Q3_K_R4", .gguf_id = 211, .file_type = 211};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {12, 1}, {96, 4}};

  struct Block {
    Half scale;
    uint8_t scales_high[4];
    uint8_t scales_low[8];
    uint8_t high[32];
    uint8_t low[64];
  };

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    map_scales(io, block, terms);
    io.plane(Plane<2, 4>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 4, 2>{}, block.high, terms.codes.data());
  }
};

struct Q4KR4 {
  using Plain = Q4K;
  static constexpr Identity kIdentity{.name = "Q4_K_R4", .gguf_id = 212, .file_type = 214};
  static constexpr int kRows = 4;
  static constexpr KernelShape kKernelShape{.rows = 8};
  static constexpr Stripes kStripes[] = {{4, 2}, {12, 1}, {128, 4}};

  struct Block {
    Half scale;
    Half minimum_scale;
    uint8_t groups_high[4];
    uint8_t groups_low[8];
    uint8_t low[128];
  };

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.half(block.minimum_scale, terms.minimum_scale);
    for (int g = 0; g < 8; ++g) {
      io.field(4, block.groups_low[g], 0, terms.scale_codes[g], 0);
      io.field(4, block.groups_low[g], 4, terms.minimums[g], 0);
      io.field(2, block.groups_high[g % 4], g / 4 * 4, terms.scale_codes[g], 4);
      io.field(2, block.groups_high[g % 4], g / 4 * 4 + 2, terms.minimums[g], 4);
    }
    map_nibbles(io, block.low, terms.codes.data());
  }
};

struct Q5KR4 {
  using Plain = Q5K;
  static constexpr Identity kIdentity{.name = "Q5_K_R4", .gguf_id = 213, .file_type = 216};
  static constexpr int kRows = 4;
  static constexpr KernelShape kKernelShape{.rows = 8};
  static constexpr Stripes kStripes[] = {{4, 2}, {12, 1}, {160, 4}};

  struct Block {
    Half scale;
    Half minimum_scale;
    uint8_t groups_high[4];
    uint8_t groups_low[8];
    uint8_t high[32];
    uint8_t low[128];
  };

  static void map(auto io, auto& block, auto& terms) {
    Q4KR4::map(io, block, terms);
    map_fours(io, Fours<1, kEvensFirstByHalf, 4>{}, block.high, terms.codes.data());
  }
};

struct Q6KR4 {
  using Plain = Q6K;
  static constexpr Identity kIdentity{.name = "Q6_K_R4", .gguf_id = 214, .file_type = 218};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {16, 1}, {192, 4}};

  struct Block {
    Half scale;
    uint8_t scales[16];
    uint8_t high[64];
    uint8_t low[128];
  };

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.signed_bytes(block.scales, terms.scale_codes.data());
    map_nibbles(io, block.low, terms.codes.data());
    map_fours(io, Fours<2, kEvensFirstByHalf, 4>{}, block.high, terms.codes.data());
  }
};

struct Iq4XsR8 {
  using Plain = Iq4Xs;
  static constexpr Identity kIdentity{.name = "IQ4_XS_R8", .gguf_id = 223, .file_type = 230};
  static constexpr int kRows = 8;
  static constexpr Stripes kStripes[] = {{2, 2}, {6, 1}, {128, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 4>{}, block.scales_low, terms.scale_codes.data());
    map_byte_pair<2>(io, block.scales_high, terms.scale_codes.data(), 4);
    io.plane(Plane<4, 4>{}, block.codes, terms.codes.data());
  }
};

}  // namespace tileq::formats::interleaved
