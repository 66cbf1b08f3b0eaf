#pragma once

#include "backends/cuda/matrix.h"
#include "backends/cuda/plan.h"

namespace tileq::cuda {

// Launches matmuls, through scratch memory that all of them share.
class Multiplier {
 public:
  Multiplier(Device& device, const Choices& choices) : device_(device), choices_(choices) {}

  // Makes room for up to `tokens`. Called for every matrix, and then allocate() once.
  void reserve(const Matrix& matrix, int64_t tokens, bool sensitive = false);
  int64_t bytes() const { return 2 * records_bytes_ + workspace_bytes_; }
  void allocate();

  // See op::Matmul for `sensitive`.
  MatmulPlan plan(const Matrix& matrix, int64_t tokens, bool sensitive = false) const;

  // multiply() takes the activations of the latest quantize(), which must have had the same method,
  // tokens and row length. Neither allocates nor waits. `bias` may be null.
  void quantize(const Matrix& matrix, Method method, const float* x, int64_t tokens);
  void multiply(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens, const float* bias,
                float* out);

 private:
  Device& device_;
  Choices choices_;
  int64_t records_bytes_ = 0;
  int64_t workspace_bytes_ = 0;
  Allocation records_;
  Allocation remainders_;
  Allocation workspace_;
};

}  // namespace tileq::cuda
