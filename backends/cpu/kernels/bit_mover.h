// The kernel that bit_moves.h describes. It does each move for all the rows of a block together, so
// reading the moves costs little.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
class BitMover {
 public:
  static void pack(const BitMoves& moves, const BlockSpan& span) {
    Words words[BitMoves::kMostWindows * BitMoves::kWindowWords];
    transpose(moves.windows, span, words);
    Lookahead lookahead = span.lookahead;
    const BitMoves::Move* move = moves.moves.data();
    uint8_t* const panel = span.panel;
    const int64_t stride = span.row_panel_bytes;
    for (const BitMoves::Field field : moves.fields) {
      if (lookahead.next < lookahead.end) lookahead.fetch_line();
      Words values;
      TILEQ_UNROLL
      for (Ints& value : values) value = S::splat(static_cast<int32_t>(field.flip));
      for (const auto* end = move + field.moves; move != end; ++move) apply(*move, words[move->word], values);
      store(field, values, panel + field.at, stride);
    }
    while (lookahead.next < lookahead.end) lookahead.fetch_line();
  }

 private:
  using Ints = typename S::Ints;
  static constexpr int kVectors = kBlockRows / S::kLanes;
  static constexpr int kPanelVectors = kPanelRows / S::kLanes;
  using Words = Ints[kVectors];  // One for each row.

  TILEQ_INLINE static void transpose(std::span<const int32_t> windows, const BlockSpan& span, Words* words) {
    const int64_t stride = span.row_bytes;
    const uint8_t* rows = span.rows;
    for (int v = 0; v < kVectors; ++v, rows += S::kLanes * stride) {
      Words* next = words;
      for (const int32_t window : windows) {
        Ints four[BitMoves::kWindowWords];
        S::load_transposed(rows + window, stride, four);
        TILEQ_UNROLL
        for (const Ints word : four) (*next++)[v] = word;
      }
    }
  }

  TILEQ_INLINE static void apply(BitMoves::Move move, const Words& words, Words& values) {
    const Ints mask = S::splat(static_cast<int32_t>(move.mask));
    if (move.shift > 0) {
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] ^= S::shift_left(words[v], move.shift) & mask;
    } else {
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] ^= S::shift_right(words[v], -move.shift) & mask;
    }
  }

  TILEQ_INLINE static void store(const BitMoves::Field& field, const Words& values, uint8_t* to, int64_t stride) {
    // put(place, value), for each vector of a field with that many bytes for each row.
    const auto each = [&](int64_t bytes, const auto& put) __attribute__((always_inline)) {
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        put(to + v / kPanelVectors * stride + v % kPanelVectors * bytes * S::kLanes,
            values[v] + static_cast<int32_t>(field.addend));
      }
    };
    if (field.bits == 32) return each(4, [](uint8_t* place, Ints value) { S::store_ints(place, value); });
    if (field.bits == 16) return each(2, [](uint8_t* place, Ints value) { S::store_low_halves(place, value); });
    if (field.bits == 8) {
      return each(1, [](uint8_t* place, Ints value) {
        S::store_signed_bytes(place, S::shift_left(value, 24) >> 24);
      });
    }
    uint64_t bits = field.addend == 0 ? 0 : ~uint64_t{0};
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v)
      bits ^= uint64_t{S::lanes_above(S::to_floats(values[v]), S::splat(0.0F))} << (v * S::kLanes);
    for (int p = 0; p < kBlockRowPanels; ++p) store_as(to + p * stride, static_cast<uint16_t>(bits >> (p * kPanelRows)));
  }
};

}  // namespace tileq::cpu
