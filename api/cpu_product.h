#pragma once

#include <tileq.h>

#include "backends/cpu/multiplier.h"
#include "backends/cpu/sorting.h"
#include "ggml/kernel_form.h"

namespace tileq::api {

// A product, and for a stack the choices of experts.
struct Multiplication : tileq_product {
  const tileq_choices* choices = nullptr;

  int64_t out_rows() const { return choices == nullptr ? tokens : tokens * choices->used; }
  int64_t x_rows() const {
    return choices != nullptr && choices->x_for_each != 0 ? out_rows() : tokens;
  }
  int32_t expert_of(int64_t row) const {
    return choices->experts[row / choices->used * choices->stride + row % choices->used];
  }
};

// One matrix or one stack on the CPU, for threads and memory that the caller brings. See tileq.h.
class CpuProduct {
 public:
  enum class Kind { kMatrix, kStack };

  CpuProduct(const Tensor& weights, Kind kind, const cpu::Options& options, bool sensitive);

  // 0 unless it is a stack.
  int64_t experts() const { return experts_; }
  int64_t workspace_bytes(int64_t out_rows, int threads) const {
    return parts(out_rows, threads).end;
  }
  void quantize(const Multiplication& product, int thread) const;
  void multiply(const Multiplication& product, int thread) const;

  void read(int64_t first_row, int64_t rows, int threads, uint8_t* out) const;

 private:
  // Offsets from the first aligned byte of the workspace, where the threads' cursors are.
  struct Parts {
    int64_t activations;
    int64_t gathered;
    int64_t sortings;
    int64_t scratch;
    int64_t end;  // With room to align.
  };

  CpuProduct(const Tensor& weights, KernelForm form, Kind kind, const cpu::Options& options,
             bool sensitive);
  Parts parts(int64_t out_rows, int threads) const;
  int64_t scratch_bytes() const;
  int64_t sorting_bytes(int64_t out_rows) const;
  cpu::Operands operands(const Multiplication& product, const Parts& at) const;
  cpu::Sorting sorted(const Multiplication& product, const Parts& at, int thread) const;
  // The row of x for that row of the result, in the order of the kernels' columns.
  const float* input(const Multiplication& product, const Parts& at, int64_t out_row,
                     int64_t expert) const;

  const Format& stored_as_;
  int64_t columns_;
  int64_t experts_;
  std::vector<int32_t> sources_;  // See KernelForm.
  std::shared_ptr<const cpu::Matrix> matrix_;
  cpu::Multiplier multiplier_;
};

}  // namespace tileq::api
