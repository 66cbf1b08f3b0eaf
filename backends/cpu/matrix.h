#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/panel.h"
#include "base/arithmetic.h"
#include "base/buffer.h"
#include "ggml/tensor.h"

namespace tileq::cpu {

inline constexpr int kBlockPanels = 4;
inline constexpr int kBlockRows = kBlockPanels * kPanelRows;

// A tensor rearranged for the kernels, in blocks of 64 rows; the last is padded with zeros.
// A quantized block is four panels. A float block is transposed: 64 values for each column.
class Matrix {
 public:
  // Refuses weights that are not finite.
  Matrix(const Tensor& tensor, Isa isa, int threads);

  const Format& format() const { return format_; }
  const Levels& levels() const { return levels_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t blocks() const { return ceil_div(rows_, kBlockRows); }
  int64_t bytes() const { return memory_.size(); }

  Panel panel(int64_t index) const {
    return {memory_.data() + index * panel_bytes_, columns_, &levels_};
  }
  template <class Element>
  const Element* float_block(int64_t index) const {
    return memory_.data<Element>() + index * kBlockRows * columns_;
  }

  void decode_row(int64_t row, std::span<float> out) const;

 private:
  void pack_coded(const Tensor& tensor, std::span<const uint8_t> bytes, int64_t first_row);
  template <class Bits>
  void pack_floats(std::span<const uint8_t> bytes, int64_t first_row);
  template <class Element>
  void decode_floats(int64_t row, std::span<float> out) const;

  const Format& format_;
  int64_t rows_;
  int64_t columns_;
  int64_t panel_bytes_;
  Buffer memory_;
  Levels levels_;
};

}  // namespace tileq::cpu
