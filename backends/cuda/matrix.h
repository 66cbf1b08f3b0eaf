#pragma once

#include "backends/cuda/device.h"
#include "ggml/tensor.h"

namespace tileq::cuda {

// A tensor on the device, in the tiles of layout.h, followed by any row scales.
class Matrix {
 public:
  // Only measures it.
  explicit Matrix(const Tensor& tensor);

  // Packs it a few megabytes at a time. Refuses weights that are not finite.
  void upload(const Tensor& tensor, Device& device, int threads);
  // Another of the same, at another address.
  Matrix copy(Device& device) const;

  const Layout& layout() const { return layout_; }
  const MatrixView& view() const { return view_; }
  int matrices() const { return matrices_; }
  int64_t bytes() const {
    return tiles_bytes_ + (has_row_scales() ? int64_t{4} * matrices_ * view_.padded_rows() : 0);
  }

 private:
  bool has_row_scales() const { return layout_.scale_kind == ScaleKind::kFloatPerRow; }
  void allocate(Device& device);

  Layout layout_;
  MatrixView view_{};
  int matrices_;
  int64_t tiles_bytes_;
  Allocation memory_;
};

}  // namespace tileq::cuda
