#pragma once

#include "backends/cuda/device.h"
#include "backends/outliers.h"
#include "ggml/tensor.h"

namespace tileq::cuda {

// With an up projection, the tensor is a gate, and the two share tiles as Output says.
struct Weights {
  const Tensor* tensor;
  const Tensor* up = nullptr;  // Of the same shape and format,
  bool has_halves = false;     // or else the lower half of each of the tensor's matrices.

  bool is_gated() const { return up != nullptr || has_halves; }
  // Of the results.
  int64_t rows() const { return tensor->matrix_rows() / (has_halves ? 2 : 1); }

  auto operator<=>(const Weights&) const = default;
};

// A tensor on the device, in the tiles of layout.h, followed by any book, any row scales and the
// energies of its columns.
class Matrix {
 public:
  // Only measures it. The tensors must live until it is uploaded.
  explicit Matrix(const Weights& weights);
  explicit Matrix(const Tensor& tensor) : Matrix(Weights{&tensor}) {}

  // Estimates the energies of its columns. upload() does so, unless it has been done.
  void sample(int threads);
  // Between those two, this lets both matrices use activations that were rounded for the other.
  void share_input_with(Matrix& other);

  // Packs it a few megabytes at a time. Refuses weights that are not finite.
  void upload(Device& device, int threads);
  // Or else keeps those bytes on the host, for stream() to upload whenever they are needed.
  void keep_on_host(Device& device, int threads);
  MatrixView stream(Device& device, uint8_t* to) const;
  // Another of the same, at another address.
  Matrix copy(Device& device) const;

  const Layout& layout() const { return layout_; }
  const MatrixView& view() const { return view_; }
  int matrices() const { return matrices_; }
  int64_t bytes() const {
    return energies_at() + (layout_.is_coded() ? int64_t{4} * matrices_ * view_.columns : 0);
  }
  // Output::bias, from the tensors' own, either of which may be null. Empty if both are.
  std::vector<float> arrange_bias(const Tensor* bias, const Tensor* up_bias) const;
  // Whether int8 is far off one of its levels, as it is off FP4's least...
  bool has_coarse_levels() const { return has_coarse_levels_; }
  // ...and, once it is sampled, whether some column has too little else to hide that.
  bool needs_real_levels() const { return needs_real_levels_; }

 private:
  // Whole row panels.
  struct Piece {
    int64_t first_row = 0;
    std::vector<uint8_t> tiles{};
    std::vector<float> scales{};
  };

  bool has_row_scales() const { return layout_.scale_kind == ScaleKind::kFloatPerRow; }
  int64_t row_scales_at() const { return tiles_bytes_ + layout_.book_bytes(); }
  int64_t energies_at() const {
    return row_scales_at() + (has_row_scales() ? int64_t{4} * matrices_ * view_.padded_rows() : 0);
  }
  // Of a row of the tensor, or with `part` 1 of the up projection.
  int64_t stored_row(int64_t row, size_t part) const;
  MatrixView view_at(const uint8_t* memory) const;
  Piece pack_piece(int64_t matrix, int64_t first, int64_t count) const;
  void pack(int threads, const std::function<void(int64_t at, std::span<const std::byte>)>& write);

  size_t parts() const { return weights_.is_gated() ? 2 : 1; }

  Weights weights_;
  Layout layout_;
  MatrixView view_{};
  int matrices_;
  int64_t tiles_bytes_;
  ColumnEnergies energies_;
  bool has_coarse_levels_ = false;
  bool needs_real_levels_ = false;
  Allocation memory_;
};

}  // namespace tileq::cuda
