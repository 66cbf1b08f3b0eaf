#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cpu/packer.h"
#include "base/arithmetic.h"
#include "base/buffer.h"
#include "base/cpu.h"
#include "ggml/tensor.h"

namespace tileq::cpu {

// A tensor rearranged for the kernels, in blocks of 64 rows. The last is padded with zeros, as is
// the last of each matrix in a stack, whose blocks are numbered straight through.
class Matrix {
 public:
  // Refuses weights that are not finite. Without Options::repack, a tensor that is mapped or
  // borrowed stays where it is.
  Matrix(const Tensor& tensor, const Options& options);
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  const Format& format() const { return format_; }
  // These three are of one matrix, if it is a stack.
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t blocks() const { return ceil_div(rows_, kBlockRows); }
  int64_t span_bytes() const { return kBlockRowPanels * packer_.row_panel_bytes(kSpanWeights); }
  int64_t bytes() const { return memory_.size(); }
  bool is_in_place() const { return in_place_ != nullptr; }

  // Of a matrix that is not in place.
  Block block(int64_t index) const { return packer_.block_at(place_of(index)); }
  // The span of block `index` that starts at column `first`. A matrix in place packs it into
  // `room`, which then needs span_bytes().
  PackedSpan span(int64_t index, int64_t first, uint8_t* room) const {
    if (is_in_place()) return packer_.pack_span(rows_of(index, in_place_, 0), first, room);
    const Block own = block(index);
    return {own, first, own.after(first, own.levels->panel_bytes)};
  }

  // These two count rows through the whole stack.
  void decode_row(int64_t row, std::span<float> out) const;
  // As a file has it, which needs a format that is not grouped.
  void read_row(int64_t row, uint8_t* out) const;

 private:
  // Each NUMA node has a part of the memory, whose four streams hold its share of the blocks of
  // every matrix.
  int64_t part_at(int node) const;
  int64_t stream_bytes(int64_t blocks) const;  // With that many of each matrix.
  BlockPlace place_of(int64_t index) const;
  // Counted through the whole stack.
  int64_t first_row(int64_t block) const {
    return block / blocks() * rows_ + block % blocks() * kBlockRows;
  }
  // `bytes` start with row `first`.
  FileRows rows_of(int64_t block, const uint8_t* bytes, int64_t first) const {
    return {bytes + (first_row(block) - first) * format_.row_bytes(columns_),
            static_cast<int>(first_row(block + 1) - first_row(block))};
  }
  // The block that holds a row of the stack, and the row's place in it.
  std::pair<Block, int> find_row(int64_t row) const {
    return {block(row / rows_ * blocks() + row % rows_ / kBlockRows),
            static_cast<int>(row % rows_ % kBlockRows)};
  }
  template <class Use>
  void for_each_float(int64_t row, const Use& use) const;

  const Format& format_;
  NodeShares shares_;
  int64_t matrices_;
  int64_t rows_;
  int64_t columns_;
  const uint8_t* in_place_;
  Tensor::ReadRows keeper_;  // Of the file that in_place_ points into.
  Packer packer_;
  int64_t row_panel_bytes_;
  Buffer memory_;
};

}  // namespace tileq::cpu
