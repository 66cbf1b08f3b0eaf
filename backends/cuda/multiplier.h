#pragma once

#include <array>

#include "backends/cuda/matrix.h"
#include "backends/cuda/plan.h"

namespace tileq::cuda {

Kernel<MatmulArguments> kernel_for(const MatmulPlan& plan, const Layout& layout,
                                   const KernelTable& kernels);

// Launches matmuls, through scratch memory that all of them share.
class Multiplier {
 public:
  Multiplier(Device& device, const Choices& choices) : device_(device), choices_(choices) {}

  // These make room for up to so many tokens. They are called for every matrix, and then either
  // allocate() once, or borrow() with bytes() that are aligned to 256.
  void reserve(const Matrix& matrix, int64_t tokens, bool sensitive = false);
  void reserve(const Matrix& stack, Routing routing);
  int64_t bytes() const;
  void allocate();
  void borrow(uint8_t* memory);

  // All that a plain product with the matrix may launch: see Device::load.
  void load_kernels(const Matrix& matrix);

  // See op::Matmul for `sensitive`.
  MatmulPlan plan(const Matrix& matrix, int64_t tokens, bool sensitive = false) const;
  MatmulPlan plan(const Matrix& stack, const Routing& routing) const;

  // multiply() takes the activations of the latest quantize(), which must have had the same method,
  // tokens and row length. Neither allocates nor waits. `bias` may be null.
  void quantize(const Matrix& matrix, Method method, const float* x, int64_t tokens);
  void multiply(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens, const float* bias,
                float* out);

  // For a stack, this takes the place of quantize(), and multiply() is then given the pairs as its
  // tokens. Its plan's segments and its rows must be the same. `sharing` pairs read each row of x.
  void sort_and_quantize(const Matrix& stack, const MatmulPlan& plan, const Routing& routing,
                         const float* routes, const float* x, int sharing);

 private:
  struct Part {
    int64_t bytes = 0;
    uint8_t* start = nullptr;
    Allocation owned{};

    void need(int64_t least) { bytes = std::max(bytes, least); }
  };
  enum PartName { kRecords, kOutliers, kPartialSums, kSegments, kPairs, kParts };

  template <class T = uint8_t>
  T* at(PartName name) const {
    return reinterpret_cast<T*>(parts_[name].start);
  }
  void reserve(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens);
  Method method_for(const Matrix& matrix, int64_t tokens, bool sensitive) const;
  QuantizeArguments quantize_arguments(const Matrix& matrix, Method method, const float* x,
                                       int64_t tokens) const;
  void quantize(const QuantizeArguments& arguments);

  Device& device_;
  Choices choices_;
  std::array<Part, kParts> parts_;
};

}  // namespace tileq::cuda
