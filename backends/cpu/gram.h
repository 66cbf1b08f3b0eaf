#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "base/cpu.h"
#include "ggml/backend.h"

namespace tileq::cpu {

// BLAS's syrk, through the float matmul kernel. Only the memory of one triangle is touched.
class GramMatrix final : public Gram {
 public:
  explicit GramMatrix(int64_t width, Isa isa = default_isa());

  void add(std::span<const float> rows, int threads) override;
  float at(int64_t i, int64_t j) const override { return *place(std::max(i, j), std::min(i, j)); }

 private:
  static constexpr int64_t kPanelColumns = 64;

  // A panel has its columns of every row, but those above its first column are never used.
  float* place(int64_t row, int64_t column) const {
    return sums_.data<float>() + (column / kPanelColumns * width_ + row) * kPanelColumns +
           column % kPanelColumns;
  }

  int64_t width_;
  Isa isa_;
  Buffer sums_;
};

}  // namespace tileq::cpu
