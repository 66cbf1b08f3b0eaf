// The kernel that bit_moves.h describes. It does each move for all the rows of a block together, so
// reading the moves costs little. A vector's parts are its pieces of 16 bytes.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
class BitMover {
 public:
  static void pack(const BitMoves& moves, const BlockSpan& span) {
    BitMover self(span);
    self.move_quads(moves.quads);
    self.move_words(moves.words);
    self.move_bytes(moves.bytes);
    while (self.lookahead_.next < self.lookahead_.end) self.lookahead_.fetch_line();
  }

 private:
  using Ints = typename S::Ints;
  using Four = Ints[4];

  static constexpr int64_t kParts = S::kLanes / 4;
  static constexpr int kWordVectors = kBlockRows / S::kLanes;  // That hold a word of each row.
  static constexpr int kByteVectors = kWordVectors / 4;
  static constexpr int kPanelVectors = kPanelRows / S::kLanes;

  explicit BitMover(const BlockSpan& span) : span_(span), lookahead_(span.lookahead) {}

  TILEQ_INLINE void prefetch() {
    if (lookahead_.next < lookahead_.end) lookahead_.fetch_line();
  }

  TILEQ_INLINE static Ints splat(uint32_t bits) { return S::splat(static_cast<int32_t>(bits)); }
  // Of vector v of a field with that many bytes for each row.
  TILEQ_INLINE uint8_t* place(int at, int v, int64_t bytes) const {
    return span_.panel + at + v / kPanelVectors * span_.stride +
           v % kPanelVectors * bytes * S::kLanes;
  }
  // Once transposed, the four give each of kLanes rows its lane.
  TILEQ_INLINE static void load_rows(const uint8_t* rows, int64_t stride, Four& four) {
    TILEQ_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = S::load_parts(rows + i * stride, 4 * stride);
  }

  // A vector's rows are read from end to end before the next's.
  TILEQ_INLINE void move_quads(std::span<const BitMoves::Quad> quads) {
    const int64_t stride = span_.row_bytes;
    const uint8_t* rows = span_.rows;
    for (int v = 0; v < kWordVectors; ++v, rows += S::kLanes * stride) {
      uint8_t* panel = place(0, v, 4);
      for (const BitMoves::Quad& quad : quads) {
        if ((&quad - quads.data()) % (kWordVectors / 2) == 0) prefetch();
        Four words;
        load_rows(rows + quad.low.from, stride, words);
        if (!quad.is_copy()) {
          Four others;
          load_rows(rows + quad.high.from, stride, others);
          TILEQ_UNROLL
          for (int i = 0; i < 4; ++i) {
            words[i] = (S::shift_right(words[i], -quad.low.shift) & splat(quad.low.mask)) ^
                       (S::shift_left(others[i], quad.high.shift) & splat(quad.high.mask));
          }
        }
        S::transpose_parts(words);
        uint8_t* to = panel + quad.at;
        const Ints flip = splat(quad.flip);
        TILEQ_UNROLL
        for (int64_t i = 0; i < 4; ++i) S::store_ints(to + i * kVectorBytes, words[i] ^ flip);
      }
    }
  }

  // Calls store(field, values) for each field. `copies` repeats a mask to fill a word.
  template <int kVectors, class Store>
  TILEQ_INLINE void move_fields(const BitMoves::Program& program, const Ints (*sources)[kVectors],
                                uint32_t copies, const Store& store) {
    const BitMoves::Move* move = program.moves.data();
    for (const BitMoves::Field& field : program.fields) {
      if ((&field - program.fields.data()) % 4 == 0) prefetch();
      Ints values[kVectors];
      TILEQ_UNROLL
      for (Ints& value : values) value = splat(field.flip * copies);
      for (const auto* end = move + field.moves; move != end; ++move) {
        const Ints mask = splat(move->mask * copies);
        const Ints* from = sources[move->from];
        if (move->shift > 0) {
          TILEQ_UNROLL
          for (int v = 0; v < kVectors; ++v)
            values[v] ^= S::shift_left(from[v], move->shift) & mask;
        } else {
          TILEQ_UNROLL
          for (int v = 0; v < kVectors; ++v)
            values[v] ^= S::shift_right(from[v], -move->shift) & mask;
        }
      }
      store(BitMoves::Field(field), values);
    }
  }

  TILEQ_INLINE void move_words(const BitMoves::Program& program) {
    Ints words[BitMoves::kMostWindows * 4][kWordVectors];
    auto* next = words;
    for (const int32_t window : program.windows) {
      const uint8_t* rows = span_.rows + window;
      for (int v = 0; v < kWordVectors; ++v, rows += S::kLanes * span_.row_bytes) {
        Four four;
        load_rows(rows, span_.row_bytes, four);
        S::transpose_parts(four);
        TILEQ_UNROLL
        for (int i = 0; i < 4; ++i) next[i][v] = four[i];
      }
      next += 4;
    }
    move_fields(
        program, words,
        1, [&](const BitMoves::Field& field, const auto& values) __attribute__((always_inline)) {
          if (field.bits == 32) {
            TILEQ_UNROLL
            for (int v = 0; v < kWordVectors; ++v) S::store_ints(place(field.at, v, 4), values[v]);
          } else {
            TILEQ_UNROLL
            for (int v = 0; v < kWordVectors; ++v)
              S::store_low_halves(place(field.at, v, 2), values[v]);
          }
        });
  }

  // Each part of a vector is a row panel, with a byte for each row.
  TILEQ_INLINE void transpose_bytes(const uint8_t* rows, Ints (*bytes)[kByteVectors], int v) const {
    static constexpr uint8_t kByByte[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    Four words[4];  // By word, and then by quarter of the row panel.
    for (int quarter = 0; quarter < 4; ++quarter) {
      Four four;
      TILEQ_UNROLL
      for (int i = 0; i < 4; ++i, rows += span_.row_bytes)
        four[i] = S::load_parts(rows, kPanelRows * span_.row_bytes);
      S::transpose_parts(four);
      TILEQ_UNROLL
      for (int i = 0; i < 4; ++i) words[i][quarter] = S::look_up(four[i], S::load_table(kByByte));
    }
    for (int word = 0; word < 4; ++word) {
      S::transpose_parts(words[word]);
      TILEQ_UNROLL
      for (int i = 0; i < 4; ++i) bytes[4 * word + i][v] = words[word][i];
    }
  }

  TILEQ_INLINE void move_bytes(const BitMoves::Program& program) {
    Ints bytes[BitMoves::kMostWindows * BitMoves::kWindowBytes][kByteVectors];
    auto* next = bytes;
    for (const int32_t window : program.windows) {
      for (int v = 0; v < kByteVectors; ++v)
        transpose_bytes(span_.rows + window + v * kParts * kPanelRows * span_.row_bytes, next, v);
      next += BitMoves::kWindowBytes;
    }
    move_fields(
        program, bytes, 0x01010101,
        [&](const BitMoves::Field& field, const auto& values) __attribute__((always_inline)) {
          uint8_t* to = span_.panel + field.at;
          TILEQ_UNROLL
          for (int v = 0; v < kByteVectors; ++v, to += kParts * span_.stride) {
            if (field.bits == 8) {
              S::store_parts(to, span_.stride,
                             S::add_bytes(values[v], splat(field.addend * 0x01010101)));
              continue;
            }
            const uint64_t bits = S::top_bits(S::shift_left(values[v], 7));
            TILEQ_UNROLL
            for (int64_t part = 0; part < kParts; ++part)
              store_as(to + part * span_.stride,
                       static_cast<uint16_t>(bits >> (part * kPanelRows)));
          }
        });
  }

  const BlockSpan span_;
  Lookahead lookahead_;
};

}  // namespace tileq::cpu
