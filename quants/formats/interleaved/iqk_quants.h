// The interleaved forms of the IQK and KS formats.
#pragma once

#include "quants/formats/interleaved/planes.h"
#include "quants/formats/iq2_k.h"
#include "quants/formats/iq3_k.h"
#include "quants/formats/iq4_k.h"
#include "quants/formats/iq4_ks.h"
#include "quants/formats/iq5_k.h"
#include "quants/formats/iq5_ks.h"

namespace tileq::formats::interleaved {

struct Iq2KR4 {
  using Plain = Iq2K;
  static constexpr Identity kIdentity{.name = "IQ2_K_R4", .gguf_id = 337, .file_type = 338};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {10, 1}, {64, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    map_byte_pair<1>(io, block.shifted, terms.shifted.data());
    io.plane(Plane<4, 8>{}, block.scales, terms.scale_codes.data());
    io.plane(Plane<2, 4>{}, block.codes, terms.codes.data());
  }
};

struct Iq3KR4 {
  using Plain = Iq3K;
  static constexpr Identity kIdentity{.name = "IQ3_K_R4", .gguf_id = 338, .file_type = 339};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {12, 1}, {96, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    map_byte_pair<1>(io, block.shifted, terms.shifted.data());
    struct Scales {
      uint8_t signs[2];
      uint8_t sizes[8];
    };
    map_through<Scales>(
        io,
        [&](Scales& plain) {
          for (int g = 0; g < 16; ++g) {
            io.field(1, block.scale_signs[g % 2], g / 2, plain.signs[g / 8], g % 8);
            io.field(4, block.scale_sizes[g % 8], g / 8 * 4, plain.sizes[g / 2], g % 2 * 4);
          }
        },
        [&](Scales& plain) {
          io.signed_nibbles(plain.signs, plain.sizes, terms.scale_codes.data());
        });
    io.plane(Plane<2, 4>{}, block.low, terms.codes.data());
    io.plane(Plane<1, 4, 2>{}, block.high, terms.codes.data());
  }
};

struct Iq4KR4 {
  using Plain = Iq4K;
  static constexpr Identity kIdentity{.name = "IQ4_K_R4", .gguf_id = 339, .file_type = 340};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {14, 1}, {128, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    map_byte_pair<1>(io, block.shifted, terms.shifted.data());
    map_scales(io, block, terms);
    map_nibbles(io, block.codes, terms.codes.data());
  }
};

struct Iq5KR4 {
  using Plain = Iq5K;
  static constexpr Identity kIdentity{.name = "IQ5_K_R4", .gguf_id = 340, .file_type = 341};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{2, 2}, {14, 1}, {160, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    io.half(block.scale, terms.scale);
    map_byte_pair<1>(io, block.shifted, terms.shifted.data());
    map_scales(io, block, terms);
    map_nibbles(io, block.low, terms.codes.data());
    map_fours(io, Fours<1, kEvensFirst, 4>{}, block.high, terms.codes.data());
  }
};

struct Iq4KsR4 {
  using Plain = Iq4Ks;
  static constexpr Identity kIdentity{.name = "IQ4_KS_R4", .gguf_id = 344, .file_type = 345};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{8, 1}, {128, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    map_groups(io, block, terms);
    map_nibbles(io, block.codes, terms.codes.data());
  }
  static void map_groups(auto io, auto& block, auto& terms) {
    for (int g = 0; g < 8; ++g) {
      io.field(1, block.groups[g], 0, terms.shifted[g], 0);
      io.field(7, block.groups[g], 1, terms.scale_codes[g], 0);
    }
  }
};

struct Iq5KsR4 {
  using Plain = Iq5Ks;
  static constexpr Identity kIdentity{.name = "IQ5_KS_R4", .gguf_id = 352, .file_type = 350};
  static constexpr int kRows = 4;
  static constexpr Stripes kStripes[] = {{8, 1}, {160, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& terms) {
    Iq4KsR4::map_groups(io, block, terms);
    map_nibbles(io, block.low, terms.codes.data());
    map_fours(io, Fours<1, kEvensFirst, 4>{}, block.high, terms.codes.data());
  }
};

}  // namespace tileq::formats::interleaved
