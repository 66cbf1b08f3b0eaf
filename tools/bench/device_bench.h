#pragma once

#include <vector>

#include "backends/cuda/matrix.h"
#include "backends/cuda/plan.h"
#include "tools/bench/matmul_bench.h"

namespace tileq {

// Inputs and results stay on the device, so only kernels are timed. The ceilings are a loop of bare
// mma instructions, and the bytes that a copy reads and writes. A GPU is not shared, so each is
// measured once.
class DeviceBench : public MatmulBench {
 public:
  DeviceBench(std::shared_ptr<cuda::Device> device, const Tensor& matrix, const BenchSize& size,
              int threads);

  double error(int64_t tokens) override;
  double seconds(int64_t tokens) override;
  double ceiling_of_operations(int64_t tokens) override;
  double ceiling_of_bytes() override;

 protected:
  cuda::Device& device() const { return *device_; }
  const cuda::Matrix& first_copy() const { return copies_.front(); }

 private:
  virtual bool multiplies_halves(int64_t tokens) const = 0;
  virtual bool can_be_recorded() const = 0;
  // What comes before multiply(), and is not timed.
  virtual void prepare(const float* /*x*/, int64_t /*tokens*/) {}
  virtual void multiply(const cuda::Matrix& matrix, const float* x, int64_t tokens, float* out) = 0;

  // Of one call, averaged over enough to hide the cost of waiting.
  double time(const std::function<void()>& launches) const;
  const float* input() const { return reinterpret_cast<const float*>(input_.get()); }
  void multiply_input(const cuda::Matrix& matrix, int64_t tokens);

  std::shared_ptr<cuda::Device> device_;
  const Tensor& matrix_;
  OutlierChannels outliers_;
  std::vector<cuda::Matrix> copies_;
  int64_t scratch_bytes_;
  cuda::Allocation scratch_;
  cuda::Allocation input_;
  cuda::Allocation output_;
  std::array<double, 2> operation_ceilings_{};  // For int8 and fp16.
  double byte_ceiling_ = 0;
};

std::unique_ptr<MatmulBench> make_device_bench(std::shared_ptr<cuda::Device> device,
                                               const cuda::Choices& choices, const Tensor& matrix,
                                               const BenchSize& size, int threads);

}  // namespace tileq
