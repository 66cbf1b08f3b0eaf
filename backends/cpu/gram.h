#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels/packed.h"
#include "base/buffer.h"
#include "base/cpu.h"
#include "ggml/backend.h"

namespace tileq::cpu {

// BLAS's syrk, through the kernels of kernels/packed.h. Unless it is exact, each column of
// 128 rows at a time is rounded to int16. Only the memory of one triangle is touched.
class GramMatrix final : public Gram {
 public:
  explicit GramMatrix(int64_t width, Isa isa = default_isa(),
                      Precision precision = Precision::kExact);

  void add(std::span<const float> rows, int threads) override;
  float at(int64_t i, int64_t j) const override { return *place(std::max(i, j), std::min(i, j)); }

 private:
  // A panel has its columns of every row, but those above its first column are never used.
  float* place(int64_t row, int64_t column) const {
    return sums_.data<float>() + (column / kBlockLanes * height_ + row) * kBlockLanes +
           column % kBlockLanes;
  }

  int64_t width_;
  int64_t height_;  // The width, in whole panels.
  const PackedKernels& kernels_;
  Buffer sums_;
};

}  // namespace tileq::cpu
