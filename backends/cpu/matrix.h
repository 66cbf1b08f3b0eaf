#pragma once

#include <cstdint>
#include <span>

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
  // Refuses weights that are not finite. Without `repack`, a tensor that is mapped or borrowed
  // stays where it is.
  Matrix(const Tensor& tensor, Isa isa, int threads, bool repack = true);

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
    return {memory_.data() + index * block_bytes_, columns_, row_panel_bytes_, &levels_};
  }
  // Of any. One in place builds it in `room`, which then needs block_bytes().
  Block block(int64_t index, uint8_t* room) const;

  void decode_row(int64_t row, std::span<float> out) const;

 private:
  // Counted through the whole stack.
  int64_t first_row(int64_t block) const {
    return block / blocks() * rows_ + block % blocks() * kBlockRows;
  }
  int64_t rows_in(int64_t block) const { return first_row(block + 1) - first_row(block); }
  // Packs block `index`, and says if its scales are finite. It writes every byte that kernels read,
  // but for the padding of a last block, which must be zeroed already.
  bool pack(const uint8_t* rows, int64_t index, uint8_t* block) const;
  bool pack_row_panel(const uint8_t* rows, int row, int count, uint8_t* block) const;
  template <class Bits>
  void pack_floats(const uint8_t* rows, int64_t count, Bits* block) const;
  template <class Element>
  void decode_floats(int64_t row, std::span<float> out) const;

  Levels levels_;
  const Format& format_;
  int64_t rows_;
  int64_t columns_;
  int64_t row_panel_bytes_;
  int64_t block_bytes_;
  const uint8_t* in_place_;
  Tensor::ReadRows keeper_;  // Of the file that in_place_ points into.
  Buffer memory_;
};

}  // namespace tileq::cpu
