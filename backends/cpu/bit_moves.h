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

// How to make one panel. It has each of its fields once for each row, side by side.
struct BitMoves {
  static constexpr int kWindowBytes = 16;
  static constexpr int kMostWindows = 24;

  // (source << shift) & mask. A negative shift is to the right.
  struct Move {
    int32_t from;
    int32_t shift;
    uint32_t mask;
  };
  // The exclusive or of its moves and `flip`, plus `addend`.
  struct Field {
    int32_t at;    // In bytes.
    int32_t bits;  // 1, 8, 16 or 32.
    int32_t moves;
    uint32_t flip;
    uint32_t addend;  // Only for 8 bits.
  };
  // Windows of a row's bytes are transposed, so that each word or byte of them is a source.
  struct Program {
    std::vector<int32_t> windows;  // In bytes from the start of the span, and all within it.
    std::vector<Field> fields;
    std::vector<Move> moves;  // Those of each field in turn. They count through all the windows.
  };
  // Four consecutive 32-bit fields that are made alike, from consecutive words. That is most of the
  // codes, and takes no detour through memory. Its moves name the first word by its byte.
  struct Quad {
    int32_t at;
    uint32_t flip;
    Move low;   // Never to the left,
    Move high;  // and never to the right.

    bool is_copy() const { return low.mask == ~0U; }
  };

  std::vector<Quad> quads;
  Program words;  // For the other fields of 32 and 16 bits.
  Program bytes;  // For those of 8 bits and of 1.
};

// One span of all the rows of a block.
struct BlockSpan {
  const uint8_t* rows;  // The span's start in the first.
  int64_t row_bytes;
  uint8_t* panel;       // The first row panel's.
  int64_t stride;       // From there to the next one's.
  Lookahead lookahead;  // All of which is fetched.
};

// For a span of `count` weights. Null if the format takes more than moves, as codewords do. The
// first call for a format takes a few milliseconds, and the result lasts as long as the process.
const BitMoves* find_bit_moves(const Format& format, int count);

}  // namespace tileq::cpu
