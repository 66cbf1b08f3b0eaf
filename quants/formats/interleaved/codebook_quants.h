// The interleaved formats with codebooks.
#pragma once

#include "quants/formats/interleaved/planes.h"
#include "quants/formats/iq1_m_r4.h"
#include "quants/formats/iq1_s_r4.h"
#include "quants/formats/iq2_s.h"
#include "quants/formats/iq2_xs.h"
#include "quants/formats/iq2_xxs.h"
#include "quants/formats/iq3_s.h"
#include "quants/formats/iq3_xxs.h"

namespace tileq::formats::interleaved {

// The rows of this and the next are inner formats: IQ1_S and IQ1_M hold other numbers.
struct Iq1SBundles {
  using Plain = Iq1SR4;
  static constexpr Identity kIdentity{
      .name = "IQ1_S_R4", .gguf_id = 219, .file_type = 224, .fallback = "IQ1_S"};
  static constexpr int kRows = 4;
  static constexpr KernelShape kKernelShape{.rows = 4, .columns = 128};
  static constexpr Stripes kStripes[] = {{4, 1}, {2, 2}};
};

struct Iq1MBundles {
  using Plain = Iq1MR4;
  static constexpr Identity kIdentity{
      .name = "IQ1_M_R4", .gguf_id = 229, .file_type = 231, .fallback = "IQ1_M"};
  static constexpr int kRows = 4;
  static constexpr KernelShape kKernelShape{.rows = 4, .columns = 128};
  static constexpr Stripes kStripes[] = {{7, 1}};
};

struct Iq2XxsR4 {
  using Plain = Iq2Xxs;
  static constexpr Identity kIdentity{.name = "IQ2_XXS_R4", .gguf_id = 216, .file_type = 219};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {64, 4}};

  struct Block {
    Half scale;
    uint8_t octets[32];
    uint8_t codes[32];
  };

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    // Below its signs, each octet has a bit of its group's scale.
    for (int i = 0; i < 32; ++i) {
      io.field(1, block.octets[i], 0, terms.scale_codes[i / 4], i % 4);
      map_even_signs(io, block.octets[i], terms.signs[i]);
    }
    io.bytes(block.codes, terms.codes.data());
  }
};

struct Iq2XsR4 {
  using Plain = Iq2Xs;
  static constexpr Identity kIdentity{.name = "IQ2_XS_R4", .gguf_id = 217, .file_type = 220};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {64, 8}, {8, 1}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 1>{}, block.scales, terms.scale_codes.data());
    for (int i = 0; i < 32; ++i) {
      io.field(8, block.octets[i][0], 0, terms.codes[i], 0);
      io.field(1, block.octets[i][1], 0, terms.codes[Terms::kHighBytes + i], 0);
      map_even_signs(io, block.octets[i][1], terms.signs[i]);
    }
  }
};

struct Iq2SR4 {
  using Plain = Iq2S;
  static constexpr Identity kIdentity{.name = "IQ2_S_R4", .gguf_id = 222, .file_type = 229};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {32, 4}, {8, 1}, {32, 4}, {8, 1}};

  struct Block {
    Half scale;
    uint8_t low[32];
    uint8_t high[8];
    uint8_t signs[32];
    uint8_t scales[8];
  };

  static void map(auto io, auto& block, auto& terms) { Plain::map(io, block, terms); }
};

struct Iq3XxsR4 {
  using Plain = Iq3Xxs;
  static constexpr Identity kIdentity{.name = "IQ3_XXS_R4", .gguf_id = 218, .file_type = 223};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {32, 4}, {64, 8}};

  struct Block {
    Half scale;
    uint8_t octets[32];
    uint8_t codes[64];
  };

  static void map(auto io, auto& block, auto& terms) { Iq2XxsR4::map(io, block, terms); }
};

struct Iq3SR4 {
  using Plain = Iq3S;
  static constexpr Identity kIdentity{.name = "IQ3_S_R4", .gguf_id = 221, .file_type = 226};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {72, 1}, {32, 4}, {4, 1}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    io.plane(Plane<4, 4>{}, block.scales, terms.scale_codes.data());
    for (int i = 0; i < 64; ++i)
      io.field(8, block.low[i], 0, terms.codes[i / 8 * 8 + kHalvesInTurn[i % 8]], 0);
    io.plane(Plane<1, 1>{}, block.high, &terms.codes[Terms::kHighBytes]);
    map_striped_signs(io, block.signs, terms.signs.data());
  }
};

}  // namespace tileq::formats::interleaved
