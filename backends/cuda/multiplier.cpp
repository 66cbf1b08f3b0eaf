#include "backends/cuda/multiplier.h"

#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

constexpr int64_t kAlignment = 256;

}  // namespace

Kernel<MatmulArguments> kernel_for(const MatmulPlan& plan, const Layout& layout,
                                   const KernelTable& kernels) {
  if (plan.kind == MatmulPlan::Kind::kGemv) return kernels.gemv(layout);
  if (plan.method == Method::kFolded) return kernels.folded(layout);
  const auto find = plan.method == Method::kDirect ? kernels.direct : kernels.halves;
  return find(layout, plan.kind == MatmulPlan::Kind::kFew);
}

Method Multiplier::method_for(const Matrix& matrix, int64_t tokens, bool sensitive) const {
  if (matrix.needs_real_levels() && !choices_.method) return Method::kFloat;
  return choose_method(matrix.layout(), choices_, tokens, sensitive);
}

void Multiplier::load_kernels(const Matrix& matrix) {
  const KernelTable& kernels = device_.kernels();
  device_.load(kernels.quantize);
  device_.load(kernels.add_partial_sums);
  // Any more tokens take the same kernel as the last of these.
  for (int64_t tokens = 1; tokens <= kFewTokens + 1; ++tokens)
    device_.load(kernel_for(plan(matrix, tokens), matrix.layout(), kernels));
}

MatmulPlan Multiplier::plan(const Matrix& matrix, int64_t tokens, bool sensitive) const {
  const Method method = method_for(matrix, tokens, sensitive);
  return plan_matmul(matrix.layout(), matrix.view(), tokens, method, device_.info());
}

MatmulPlan Multiplier::plan(const Matrix& stack, const Routing& routing) const {
  const Method method = method_for(stack, routing.expected_tokens(), false);
  return plan_experts(stack.layout(), stack.view(), routing, method, device_.info());
}

void Multiplier::reserve(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens) {
  // Outliers are read eight tokens at a time, so up to seven past the end.
  const int64_t records = tokens * matrix.view().tile_columns + 7;
  parts_[kRecords].need(records * record_bytes(plan.method));
  parts_[kOutliers].need(records * record_bytes(plan.method));
  parts_[kPartialSums].need(plan.workspace_bytes());
  parts_[kSegments].need(plan.most_segments * int64_t{sizeof(Segment)});
}

void Multiplier::reserve(const Matrix& matrix, int64_t tokens, bool sensitive) {
  // Above gemv's range, a plan is the same up to the next multiple of 8 tokens.
  for (int64_t multiple = 8; multiple < tokens + 8; multiple += 8) {
    const int64_t count = std::min(multiple, tokens);
    reserve(matrix, plan(matrix, count, sensitive), count);
    // Whether it will need them as fp16 may not be known yet.
    if (matrix.has_coarse_levels())
      reserve(matrix,
              plan_matmul(matrix.layout(), matrix.view(), count, Method::kFloat, device_.info()),
              count);
  }
}

void Multiplier::reserve(const Matrix& stack, Routing routing) {
  parts_[kPairs].need(routing.pairs() * int64_t{sizeof(int32_t)});
  for (; routing.tokens > 0; --routing.tokens) {
    reserve(stack, plan(stack, routing), routing.pairs());
    if (stack.has_coarse_levels())
      reserve(stack,
              plan_experts(stack.layout(), stack.view(), routing, Method::kFloat, device_.info()),
              routing.pairs());
  }
}

int64_t Multiplier::bytes() const {
  int64_t total = 0;
  for (const Part& part : parts_) total += round_up(part.bytes, kAlignment);
  return total;
}

// Apart, so that the emulator and compute-sanitizer see an overrun of any one.
void Multiplier::allocate() {
  for (Part& part : parts_) {
    if (part.bytes > 0) part.owned = device_.allocate(part.bytes);
    part.start = part.owned.get();
  }
}

void Multiplier::borrow(uint8_t* memory) {
  for (Part& part : parts_) {
    part.start = memory;
    memory += round_up(part.bytes, kAlignment);
  }
}

QuantizeArguments Multiplier::quantize_arguments(const Matrix& matrix, Method method,
                                                 const float* x, int64_t tokens) const {
  return {x,
          matrix.energies(),
          at(kRecords),
          at(kOutliers),
          static_cast<int>(tokens),
          matrix.view().columns,
          matrix.view().tile_columns,
          method};
}

void Multiplier::quantize(const QuantizeArguments& arguments) {
  device_.launch(device_.kernels().quantize,
                 {{arguments.tokens, ceil_div(arguments.tile_columns, kQuantizeWarps)},
                  kQuantizeWarps * kWarpLanes},
                 arguments);
}

void Multiplier::quantize(const Matrix& matrix, Method method, const float* x, int64_t tokens) {
  quantize(quantize_arguments(matrix, method, x, tokens));
}

void Multiplier::sort_and_quantize(const Matrix& stack, const MatmulPlan& plan,
                                   const Routing& routing, const float* routes, const float* x,
                                   int sharing) {
  const auto threads = std::min<int64_t>(kSortThreads, round_up(routing.experts, kWarpLanes));
  device_.launch(device_.kernels().sort_pairs, {{}, static_cast<int>(threads), 4 * routing.experts},
                 {routes, at<int32_t>(kPairs), at<Segment>(kSegments),
                  static_cast<int>(routing.tokens), routing.experts, routing.used,
                  stack.view().padded_rows(), plan.segment_tokens(), plan.most_segments});
  QuantizeArguments arguments = quantize_arguments(stack, plan.method, x, routing.pairs());
  arguments.pairs = at<int32_t>(kPairs);
  arguments.sharing = sharing;
  arguments.routes = routes;
  arguments.used = routing.used;
  quantize(arguments);
}

void Multiplier::multiply(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens,
                          const float* bias, float* out) {
  MatmulArguments arguments{matrix.view(),
                            at(kRecords),
                            at(kOutliers),
                            bias,
                            out,
                            at<float>(kPartialSums),
                            static_cast<int>(tokens),
                            plan.split};
  if (plan.most_segments > 0) {
    arguments.segments = at<Segment>(kSegments);
    arguments.pairs = at<int32_t>(kPairs);
  }
  device_.launch(kernel_for(plan, matrix.layout(), device_.kernels()), plan.launch, arguments);
  if (plan.needs_second_pass()) {
    device_.launch(device_.kernels().add_partial_sums,
                   {{plan.split.patches, plan.split.patch_tokens / 8}, plan.split.patch_rows()},
                   arguments);
  }
}

}  // namespace tileq::cuda
