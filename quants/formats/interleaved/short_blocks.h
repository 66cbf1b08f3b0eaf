// The interleaved forms of the formats with blocks of 32.
#pragma once

#include "quants/formats/interleaved/planes.h"
#include "quants/formats/iq4_nl.h"
#include "quants/formats/mxfp4.h"
#include "quants/formats/q4_0.h"
#include "quants/formats/q5_0.h"
#include "quants/formats/q6_0.h"
#include "quants/formats/q8_0.h"

namespace tileq::formats::interleaved {

struct Q4R8 {
  using Plain = Q4_0;
  static constexpr Identity kIdentity{.name = "Q4_0_R8", .gguf_id = 202, .file_type = 202};
  static constexpr int kRows = 8;
  static constexpr KernelShape kKernelShape{.rows = 16};
  static constexpr Stripes kStripes[] = {{2, 2}, {16, 4}};
};

struct Q5R4 {
  using Plain = Q5_0;
  static constexpr Identity kIdentity{.name = "Q5_0_R4", .gguf_id = 206, .file_type = 208};
  static constexpr int kRows = 4;
  static constexpr KernelShape kKernelShape{.rows = 8};
  static constexpr Stripes kStripes[] = {{2, 2}, {20, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    map_nibbles(io, block.low, codes);
    map_fours(io, Fours<1, kHalvesInTurn, 4>{}, block.high, codes);
  }
};

struct Q6R4 {
  using Plain = Q6_0;
  static constexpr Identity kIdentity{.name = "Q6_0_R4", .gguf_id = 233, .file_type = 335};
  static constexpr int kRows = 4;
  static constexpr KernelShape kKernelShape{.rows = 8};
  static constexpr Stripes kStripes[] = {{2, 2}, {24, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    map_nibbles(io, block.low, codes);
    io.plane(Plane<2, 4, 4>{}, block.high, codes);
  }
};

struct Q8R8 {
  using Plain = Q8_0;
  static constexpr Identity kIdentity{.name = "Q8_0_R8", .gguf_id = 208, .file_type = 207};
  static constexpr int kRows = 8;
  static constexpr KernelShape kKernelShape{.rows = 16};
  static constexpr Stripes kStripes[] = {{2, 2}, {32, 4}};
};

struct Iq4NlR4 {
  using Plain = Iq4Nl;
  static constexpr Identity kIdentity{.name = "IQ4_NL_R4", .gguf_id = 220, .file_type = 225};
  static constexpr int kRows = 4;
  static constexpr KernelShape kKernelShape{.rows = 8};
  static constexpr Stripes kStripes[] = {{2, 2}, {16, 4}};

  using Block = Plain::Block;

  static void map(auto io, auto& block, auto& scale, auto* codes) {
    io.half(block.scale, scale);
    map_nibbles(io, block.codes, codes);
  }
};

struct Mxfp4R8 {
  using Plain = Mxfp4;
  static constexpr Identity kIdentity{.name = "MXFP4_R8", .gguf_id = 353, .file_type = 351};
  static constexpr int kRows = 8;
  static constexpr KernelShape kKernelShape{.rows = 16};
  static constexpr Stripes kStripes[] = {{1, 1}, {16, 4}};
};

}  // namespace tileq::formats::interleaved
