#pragma once

#include <tileq.h>

#include "backends/cpu/multiplier.h"
#include "ggml/kernel_form.h"

namespace tileq::api {

// One matrix on the CPU, for threads and memory that the caller brings. See tileq.h.
class CpuProduct {
 public:
  CpuProduct(const Tensor& weights, const cpu::Options& options);

  int64_t workspace_bytes(int64_t tokens, int threads) const { return parts(tokens, threads).end; }
  void quantize(const tileq_product& product, int thread) const;
  void multiply(const tileq_product& product, int thread) const;

 private:
  // Offsets from the first aligned byte of the workspace, where the threads' cursors are.
  struct Parts {
    int64_t activations;
    int64_t gathered;
    int64_t scratch;
    int64_t end;  // With room to align.
  };

  CpuProduct(const Tensor& weights, KernelForm form, const cpu::Options& options);
  Parts parts(int64_t tokens, int threads) const;
  int64_t scratch_bytes() const;
  cpu::Operands operands(const tileq_product& product, const Parts& at) const;

  int64_t columns_;
  std::vector<int32_t> sources_;  // See KernelForm.
  cpu::Multiplier multiplier_;
};

}  // namespace tileq::api
