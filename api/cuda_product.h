#pragma once

#include <tileq.h>

#include <mutex>

#include "backends/cuda/backend.h"
#include "backends/cuda/multiplier.h"
#include "ggml/kernel_form.h"

namespace tileq::api {

// Its warnings go to tileq_cuda_warnings.
cuda::Options cuda_options(Precision precision, int threads);

// One matrix on a GPU, for a stream and memory that the caller brings. See tileq.h.
class CudaProduct {
 public:
  // The device is for it alone.
  CudaProduct(std::shared_ptr<cuda::Device> device, const Tensor& weights, Precision precision,
              int threads);

  int64_t workspace_bytes(int64_t tokens) const;
  void multiply(const tileq_product& product, void* stream) const;

 private:
  int64_t gathered_bytes(int64_t tokens) const;

  std::shared_ptr<cuda::Device> device_;
  cuda::Choices choices_;
  int columns_;
  std::unique_ptr<cuda::Matrix> matrix_;
  cuda::Allocation sources_;  // See KernelForm.
  mutable std::mutex turn_;
  // The latest, since each product asks again, and planning every smaller one takes a while.
  mutable int64_t measured_tokens_ = -1;
  mutable int64_t measured_bytes_ = 0;
};

}  // namespace tileq::api
