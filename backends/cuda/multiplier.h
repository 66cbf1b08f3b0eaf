#pragma once

#include <array>

#include "backends/cuda/matrix.h"
#include "backends/cuda/plan.h"

namespace tileq::cuda {

// Not for gemv.
Kernel<MatmulArguments> kernel_for(const MatmulPlan& plan, const Layout& layout,
                                   const KernelTable& kernels);

// A matrix in one product.
struct Factor {
  const Matrix* matrix;
  MatrixView view;  // Its own, or where it has been streamed to.
  Output output;
  bool sensitive = false;  // See op::Matmul.
};

// Launches matmuls, through scratch memory that all of them share.
class Multiplier {
 public:
  Multiplier(Device& device, const Choices& choices) : device_(device), choices_(choices) {}

  // These make room for up to so many tokens. They are called for every matrix, and then either
  // allocate() once, or borrow() with bytes() that are aligned to 256.
  void reserve(const Matrix& matrix, int64_t tokens, bool sensitive = false);
  void reserve(const Matrix& stack, Routing routing);
  // For that one product alone.
  void reserve(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens);
  int64_t bytes() const;
  void allocate();
  void borrow(uint8_t* memory);

  // All that a plain product with the matrix may launch: see Device::load.
  void load_kernels(const Matrix& matrix);

  MatmulPlan plan(const Matrix& matrix, int64_t tokens, bool sensitive = false) const;
  MatmulPlan plan(const Matrix& stack, const Routing& routing) const;

  // By up to kGemvParts matrices, or by one stack if x has routes. It neither allocates nor waits.
  // An operand with the same `name` as the last, unless that is 0, is not rounded again. A blend
  // needs a single matrix with room for another addend.
  void start(const Operand& x, int64_t tokens, std::span<const Factor> factors, int name = 0,
             const BlendView& blend = {});
  // One of these has to follow, since any gemv is held back. The second returns whether there was
  // one, which then also routes the tokens. Its counter is zero before and after.
  void finish();
  bool finish_with(const RouteArguments& route, int32_t* counter);

  // All of that, for a plain product of dense rows.
  void multiply(const Matrix& matrix, const float* x, int64_t tokens, float* out);
  // Comes before names are used for other values.
  void forget() { held_ = {}; }

 private:
  struct Part {
    int64_t bytes = 0;
    uint8_t* start = nullptr;
    Allocation owned{};

    void need(int64_t least) { bytes = std::max(bytes, least); }
  };
  enum PartName { kRecords, kOutliers, kPartialSums, kCounters, kSegments, kPairs, kParts };

  // What the records hold.
  struct Held {
    int name = 0;
    Method method = Method::kFloat;
    bool is_swizzled = false;
    // For experts.
    int rows = 0;
    int columns = 0;
    int segment_tokens = 0;

    bool operator==(const Held&) const = default;
  };

  template <class T = uint8_t>
  T* at(PartName name) const {
    return reinterpret_cast<T*>(parts_[name].start);
  }
  Method method_for(const Matrix& matrix, int64_t tokens, bool sensitive) const;
  int counter_count() const { return kTileKernelWarps * device_.info().multiprocessors; }
  SwizzledRecords swizzled(const MatmulPlan& plan, const MatrixView& matrix, int64_t tokens) const;

  void sort(const Operand& x, const Routing& routing, const Factor& factor, const MatmulPlan& plan);
  void quantize(const Operand& x, int tokens, const Factor& factor, const MatmulPlan& plan);
  void launch(int tokens, const Factor& factor, const MatmulPlan& plan);

  Device& device_;
  Choices choices_;
  std::array<Part, kParts> parts_;
  Held held_;
  std::optional<std::pair<Launch, GemvArguments>> gemv_;
};

}  // namespace tileq::cuda
