// Packing whole blocks with vectors, fast enough to do for every token of a model that stays in its
// file.
//
// For most formats, packing a panel only moves bits about, in the same way for each row. So the
// moves need not be written for each format: they are found by packing one bit at a time, and then
// checked on random rows. A kernel gives each row a lane, and makes them all at once.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/panel.h"

namespace tileq::cpu {

// How to make one panel. A row's bytes are read in windows of four words, which may overlap.
struct BitMoves {
  static constexpr int kWindowWords = 4;
  static constexpr int kMostWindows = 32;

  // (word << shift) & mask. A negative shift is to the right.
  struct Move {
    int32_t word;  // Counted through all the windows.
    int32_t shift;
    uint32_t mask;
  };
  // Something that a panel has once for each of its rows, side by side. It is (the exclusive or of
  // its moves and `flip`) + `addend`.
  struct Field {
    int32_t at;    // In bytes.
    int32_t bits;  // 1, 8, 16 or 32.
    int32_t moves;
    uint32_t flip;
    uint32_t addend;
  };

  std::vector<int32_t> windows;  // In bytes from the start of the span, and all within it.
  std::vector<Field> fields;
  std::vector<Move> moves;  // Those of each field in turn.
};

// One span of all the rows of a block.
struct BlockSpan {
  const uint8_t* rows;  // The span's start in the first.
  int64_t row_bytes;
  uint8_t* panel;  // The first row panel's.
  int64_t row_panel_bytes;
  Lookahead lookahead;  // All of which is fetched.
};

// For a span of `count` weights. Null if the format takes more than moves, as codewords do. The
// first call for a format takes a few milliseconds, and the result lasts as long as the process.
const BitMoves* find_bit_moves(const Format& format, int count);

}  // namespace tileq::cpu
