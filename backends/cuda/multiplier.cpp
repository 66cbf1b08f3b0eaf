#include "backends/cuda/multiplier.h"

#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

Kernel<MatmulArguments> kernel_for(const MatmulPlan& plan, const Layout& layout,
                                   const KernelTable& kernels) {
  if (plan.kind == MatmulPlan::Kind::kGemv) return kernels.gemv(layout);
  if (plan.method == Method::kFolded) return kernels.folded(layout);
  const auto find = plan.method == Method::kDirect ? kernels.direct : kernels.halves;
  return find(layout, plan.kind == MatmulPlan::Kind::kFew);
}

}  // namespace

MatmulPlan Multiplier::plan(const Matrix& matrix, int64_t tokens, bool sensitive) const {
  const Method method = choose_method(matrix.layout(), choices_, tokens, sensitive);
  return plan_matmul(matrix.layout(), matrix.view(), tokens, method, device_.info());
}

void Multiplier::reserve(const Matrix& matrix, int64_t tokens, bool sensitive) {
  // Above gemv's range, a plan is the same up to the next multiple of 8 tokens.
  for (int64_t multiple = 8; multiple < tokens + 8; multiple += 8) {
    const int64_t count = std::min(multiple, tokens);
    const MatmulPlan chosen = plan(matrix, count, sensitive);
    // Remainders are read eight tokens at a time, so up to seven past the end.
    const int64_t records = count * matrix.view().tile_columns + 7;
    records_bytes_ = std::max(records_bytes_, records * record_bytes(chosen.method));
    workspace_bytes_ = std::max(workspace_bytes_, chosen.workspace_bytes());
  }
}

void Multiplier::allocate() {
  if (workspace_bytes_ > 0) workspace_ = device_.allocate(workspace_bytes_);
  if (records_bytes_ == 0) return;
  records_ = device_.allocate(records_bytes_);
  remainders_ = device_.allocate(records_bytes_);
}

void Multiplier::quantize(const Matrix& matrix, Method method, const float* x, int64_t tokens) {
  const MatrixView& view = matrix.view();
  device_.launch(
      device_.kernels().quantize,
      {{tokens, ceil_div(view.tile_columns, kQuantizeWarps)}, kQuantizeWarps * kWarpLanes},
      {x, records_.get(), remainders_.get(), static_cast<int>(tokens), view.columns,
       view.tile_columns, method});
}

void Multiplier::multiply(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens,
                          const float* bias, float* out) {
  const MatmulArguments arguments{matrix.view(),
                                  records_.get(),
                                  remainders_.get(),
                                  bias,
                                  out,
                                  reinterpret_cast<float*>(workspace_.get()),
                                  static_cast<int>(tokens),
                                  plan.split};
  device_.launch(kernel_for(plan, matrix.layout(), device_.kernels()), plan.launch, arguments);
  if (plan.needs_second_pass()) {
    device_.launch(device_.kernels().add_partial_sums,
                   {{plan.split.patches, plan.split.patch_tokens / 8}, plan.split.patch_rows()},
                   arguments);
  }
}

}  // namespace tileq::cuda
