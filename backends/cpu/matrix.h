#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "backends/cpu/panel.h"
#include "base/arithmetic.h"
#include "base/buffer.h"
#include "ggml/tensor.h"

namespace tileq::cpu {

// A tensor rearranged for the kernels, in blocks of 64 rows; the last is padded with zeros.
// A quantized block is strips of panels. A float block is transposed: 64 values for each column.
class Matrix {
 public:
  // Refuses weights that are not finite. Without `repack`, a tensor that lies in a mapped file
  // stays there.
  Matrix(const Tensor& tensor, Isa isa, int threads, bool repack = true);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t blocks() const { return ceil_div(rows_, kBlockRows); }
  int64_t block_bytes() const { return block_bytes_; }
  int64_t bytes() const { return memory_.size(); }
  bool is_mapped() const { return mapped_.has_value(); }

  // Of a matrix that is not mapped.
  Block block(int64_t index) const {
    return {memory_.data() + index * block_bytes_, columns_, strip_bytes_, &levels_};
  }
  // Of any. A mapped one builds it in `room`, which then needs block_bytes().
  Block block(int64_t index, uint8_t* room) const;

  void decode_row(int64_t row, std::span<float> out) const;

 private:
  // Packs block `index`, and says if its scales are finite. It writes every byte that kernels read,
  // but for the padding of a last block, which must be zeroed already.
  bool pack(const uint8_t* rows, int64_t index, uint8_t* block) const;
  bool pack_strip(const uint8_t* rows, int row, int count, uint8_t* block) const;
  template <class Bits>
  void pack_floats(const uint8_t* rows, int64_t count, Bits* block) const;
  template <class Element>
  void decode_floats(int64_t row, std::span<float> out) const;

  Levels levels_;
  const Format& format_;
  int64_t rows_;
  int64_t columns_;
  int64_t strip_bytes_;
  int64_t block_bytes_;
  std::optional<MappedRows> mapped_;
  Buffer memory_;
};

}  // namespace tileq::cpu
