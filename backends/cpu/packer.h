#pragma once

#include <cstdint>

#include "backends/cpu/bit_moves.h"
#include "backends/cpu/panel.h"
#include "base/cpu.h"

namespace tileq::cpu {

// Up to kBlockRows rows of a matrix, as a file has them.
struct FileRows {
  const uint8_t* bytes;
  int count;
};

// See Block.
struct BlockPlace {
  uint8_t* bytes;
  int64_t stride;

  uint8_t* row_panel(int64_t row) const { return bytes + row / kPanelRows * stride; }
};

// Turns a file's rows into the blocks that panel.h draws.
class Packer {
 public:
  // `weights` is how many it is going to pack.
  Packer(const Format& format, int64_t columns, Isa isa, int64_t weights);

  int64_t row_panel_bytes(int64_t columns) const;
  Block block_at(const BlockPlace& place) const {
    return {place.bytes, columns_, place.stride, &levels_};
  }

  // Packs whole rows, and says if their weights are known to be finite. Missing rows must be zeroed
  // already.
  bool pack_block(FileRows rows, const BlockPlace& block) const;
  // Packs the span at column `first` as a block of its own.
  PackedSpan pack_span(FileRows rows, int64_t first, uint8_t* room) const;

 private:
  // Where a span goes.
  struct Target {
    BlockPlace block;
    int64_t columns;
    int64_t first;
    Lookahead lookahead;  // What to fetch meanwhile.
  };

  // That span's share of the next block's rows.
  Lookahead after(FileRows rows, int64_t first) const;
  // Null unless they serve these rows.
  const BitMoves* moves_for(FileRows rows, int64_t first) const;

  // It says if the scales are finite, wherever that costs nothing to find.
  bool pack(FileRows rows, int64_t first, const Target& target) const;
  void move_bits(const BitMoves& moves, FileRows rows, int64_t first, const Target& target) const;
  bool has_finite_halves(const BitMoves& moves, const Target& target) const;
  bool pack_terms(FileRows rows, int64_t first, const Target& target) const;
  template <class Bits>
  void transpose(FileRows rows, int64_t first, const Target& target) const;

  const Format& format_;
  int64_t columns_;
  int64_t row_bytes_;
  int64_t span_bytes_;  // In the file, for a row.
  Levels levels_;
  int64_t span_stride_;  // Of a whole span that is a block of its own.
  void (*move_bits_)(const BitMoves& moves, const BlockSpan& span);
  const BitMoves* whole_moves_ = nullptr;
  const BitMoves* last_moves_ = nullptr;  // For a short span.
};

}  // namespace tileq::cpu
