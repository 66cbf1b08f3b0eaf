#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/backend.h"
#include "backends/cpu/bit_moves.h"
#include "backends/cpu/panel.h"
#include "base/arithmetic.h"
#include "base/buffer.h"
#include "base/cpu.h"
#include "ggml/tensor.h"

namespace tileq::cpu {

// A tensor rearranged for the kernels, in blocks of 64 rows. The last is padded with zeros, as is
// the last of each matrix in a stack, whose blocks are numbered straight through. A quantized block
// is row panels of panels. A float block is transposed: 64 values for each column.
class Matrix {
 public:
  // Refuses weights that are not finite. Without Options::repack, a tensor that is mapped or borrowed
  // stays where it is.
  Matrix(const Tensor& tensor, const Options& options);

  const Format& format() const { return format_; }
  // These three are of one matrix, if it is a stack.
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t blocks() const { return ceil_div(rows_, kBlockRows); }
  int64_t block_bytes() const { return block_bytes_; }
  int64_t bytes() const { return memory_.size(); }
  bool is_in_place() const { return in_place_ != nullptr; }

  // Of a matrix that is not in place.
  Block block(int64_t index) const {
    return {place_of(index), columns_, row_panel_bytes_, &levels_};
  }
  // Of any. One in place builds it in `room`, which then needs block_bytes().
  Block block(int64_t index, uint8_t* room) const;

  void decode_row(int64_t row, std::span<float> out) const;

 private:
  // Each NUMA node has a part of the memory, with its share of the blocks of every matrix.
  int64_t part_at(int node) const;
  uint8_t* place_of(int64_t index) const;
  // Counted through the whole stack.
  int64_t first_row(int64_t block) const {
    return block / blocks() * rows_ + block % blocks() * kBlockRows;
  }
  int64_t rows_in(int64_t block) const { return first_row(block + 1) - first_row(block); }
  // Packs block `index`, and says if its scales are known to be finite. It writes every byte that kernels read,
  // but for the padding of a last block, which must be zeroed already.
  bool pack(const uint8_t* rows, int64_t index, uint8_t* block) const;
  bool can_move_bits(int64_t index) const;
  void move_bits(const uint8_t* rows, uint8_t* block) const;
  bool has_finite_halves(const uint8_t* block) const;
  bool pack_row_panel(const uint8_t* rows, int row, int count, uint8_t* block) const;
  template <class Bits>
  void pack_floats(const uint8_t* rows, int64_t count, Bits* block) const;
  template <class Element>
  void decode_floats(int64_t row, std::span<float> out) const;

  Levels levels_;
  const Format& format_;
  NodeShares shares_;
  int64_t matrices_;
  int64_t rows_;
  int64_t columns_;
  int64_t row_panel_bytes_;
  int64_t block_bytes_;
  const uint8_t* in_place_;
  Tensor::ReadRows keeper_;  // Of the file that in_place_ points into.
  Buffer memory_;
  void (*move_bits_)(const BitMoves& moves, const BlockSpan& span);
  // For whole spans, and for the last. Both are null if either is.
  const BitMoves* span_moves_ = nullptr;
  const BitMoves* last_moves_ = nullptr;
};

}  // namespace tileq::cpu
