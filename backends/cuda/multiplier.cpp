#include "backends/cuda/multiplier.h"

#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

constexpr int64_t kAlignment = 256;

}  // namespace

Kernel<MatmulArguments> kernel_for(const MatmulPlan& plan, const Layout& layout,
                                   const KernelTable& kernels) {
  if (plan.kind == MatmulPlan::Kind::kWgmma) return kernels.wgmma;
  if (plan.method == Method::kFolded) return kernels.folded;
  const bool few = plan.kind == MatmulPlan::Kind::kFew;
  return plan.method == Method::kDirect ? kernels.direct(layout, few) : kernels.halves(few);
}

Method Multiplier::method_for(const Matrix& matrix, int64_t tokens, bool sensitive) const {
  if (matrix.needs_real_levels() && !choices_.method) return Method::kFloat;
  return choose_method(matrix.layout(), choices_, tokens, sensitive);
}

void Multiplier::load_kernels(const Matrix& matrix) {
  const KernelTable& kernels = device_.kernels();
  device_.load(kernels.quantize);
  device_.load(kernels.gemv);
  if (choices_.paths.wgmma) device_.load(kernels.wgmma);
  // Any more tokens take wgmma, or the same kernel as the last of these.
  for (int64_t tokens = 1; tokens <= kFewTokens + 1; ++tokens) {
    if (const MatmulPlan own = plan(matrix, tokens); own.kind != MatmulPlan::Kind::kGemv)
      device_.load(kernel_for(own, matrix.layout(), kernels));
  }
}

MatmulPlan Multiplier::plan(const Matrix& matrix, int64_t tokens, bool sensitive) const {
  const Method method = method_for(matrix, tokens, sensitive);
  return plan_matmul(matrix.layout(), matrix.view(), tokens, method, device_.info(), choices_);
}

MatmulPlan Multiplier::plan(const Matrix& stack, const Routing& routing) const {
  const Method method = method_for(stack, routing.expected_tokens(), false);
  return plan_experts(stack.layout(), stack.view(), routing, method, device_.info(), choices_);
}

SwizzledRecords Multiplier::swizzled(const MatmulPlan& plan, const MatrixView& matrix,
                                     int64_t tokens) const {
  return {plan.kind == MatmulPlan::Kind::kWgmma ? at(kRecords) : nullptr, matrix.tile_columns,
          static_cast<int>(round_up(tokens, 8))};
}

void Multiplier::reserve(const Matrix& matrix, const MatmulPlan& plan, int64_t tokens) {
  if (plan.kind == MatmulPlan::Kind::kGemv) return;
  if (plan.kind == MatmulPlan::Kind::kWgmma) {
    parts_[kRecords].need(swizzled(plan, matrix.view(), tokens).bytes());
  } else {
    // Outliers are read eight tokens at a time, so up to seven past the end.
    const int64_t bytes = (tokens * matrix.view().tile_columns + 7) * record_bytes(plan.method);
    parts_[kRecords].need(bytes);
    if (plan.method != Method::kFloat) parts_[kOutliers].need(bytes);
  }
  parts_[kPartialSums].need(plan.workspace_bytes());
  parts_[kCounters].need(counter_count() * int64_t{sizeof(int32_t)});
  parts_[kSegments].need(plan.most_segments * int64_t{sizeof(Segment)});
}

void Multiplier::reserve(const Matrix& matrix, int64_t tokens, bool sensitive) {
  // Above kFewTokens, a plan is the same up to the next multiple of 8 tokens.
  for (int64_t next = 1; next < tokens + 8; next += next < kFewTokens ? 1 : 8) {
    const int64_t count = std::min(next, tokens);
    reserve(matrix, plan(matrix, count, sensitive), count);
    // Whether it will need them as fp16 may not be known yet.
    if (matrix.has_coarse_levels()) {
      reserve(matrix,
              plan_matmul(matrix.layout(), matrix.view(), count, Method::kFloat, device_.info(),
                          choices_),
              count);
    }
  }
}

void Multiplier::reserve(const Matrix& stack, Routing routing) {
  parts_[kPairs].need(routing.pairs() * int64_t{sizeof(int32_t)});
  for (; routing.tokens > 0; --routing.tokens) {
    reserve(stack, plan(stack, routing), routing.pairs());
    if (stack.has_coarse_levels()) {
      reserve(stack,
              plan_experts(stack.layout(), stack.view(), routing, Method::kFloat, device_.info(),
                           choices_),
              routing.pairs());
    }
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

void Multiplier::sort(const Operand& x, const Routing& routing, const Factor& factor,
                      const MatmulPlan& plan) {
  const auto warps =
      static_cast<int>(std::min<int64_t>(kSortWarps, ceil_div(routing.pairs(), 128)));
  device_.launch(device_.kernels().sort_pairs,
                 {{routing.experts}, warps * kWarpLanes, 4 * (routing.experts + warps)},
                 {x.routes, at<int32_t>(kPairs), at<Segment>(kSegments),
                  static_cast<int>(routing.tokens), routing.experts, routing.used,
                  factor.view.padded_rows(), plan.segment_tokens(), plan.most_segments});
}

void Multiplier::quantize(const Operand& x, int tokens, const Factor& factor,
                          const MatmulPlan& plan) {
  const MatrixView& matrix = factor.view;
  const auto warps = std::min<int64_t>(kQuantizeWarps, ceil_div(matrix.tile_columns, kWarpRecords));
  device_.launch(device_.kernels().quantize,
                 {{tokens}, static_cast<int>(warps) * kWarpLanes, kNormBytes},
                 {.x = x,
                  .energies = matrix.energies,
                  .pairs = x.routes != nullptr ? at<int32_t>(kPairs) : nullptr,
                  .records = at(kRecords),
                  .outliers = at(kOutliers),
                  .swizzled = swizzled(plan, matrix, tokens),
                  .counters = at<int32_t>(kCounters),
                  .counter_count = counter_count(),
                  .tokens = tokens,
                  .columns = matrix.columns,
                  .method = plan.method});
}

void Multiplier::launch(int tokens, const Factor& factor, const MatmulPlan& plan) {
  const bool is_stack = plan.most_segments > 0;
  device_.launch(kernel_for(plan, factor.matrix->layout(), device_.kernels()), plan.launch,
                 {.matrix = factor.view,
                  .output = factor.output,
                  .records = at(kRecords),
                  .outliers = at(kOutliers),
                  .swizzled = swizzled(plan, factor.view, tokens),
                  .workspace = at<float>(kPartialSums),
                  .counters = at<int32_t>(kCounters),
                  .tokens = tokens,
                  .split = plan.split,
                  .segments = is_stack ? at<Segment>(kSegments) : nullptr,
                  .pairs = is_stack ? at<int32_t>(kPairs) : nullptr,
                  .folds = plan.method == Method::kFolded,
                  .gives_up = choices_.is_on_trial});
}

void Multiplier::start(const Operand& x, int64_t tokens, std::span<const Factor> factors, int name,
                       const BlendView& blend) {
  device_.overlap_launches(choices_.paths.dependent_launch);
  const auto pairs = static_cast<int>(tokens * x.used);
  GemvArguments gemv{.x = x, .tokens = pairs, .blend = blend};
  int parts = 0;
  int gemv_blocks = 1;
  for (Factor factor : factors) {
    const Matrix& matrix = *factor.matrix;
    const Routing routing{tokens, matrix.matrices(), x.used};
    const bool is_stack = x.routes != nullptr;
    const MatmulPlan own =
        is_stack ? plan(matrix, routing) : plan(matrix, tokens, factor.sensitive);
    if (own.kind == MatmulPlan::Kind::kGemv) {
      gemv.parts[parts++] = {factor.view, factor.output};
      gemv_blocks = std::max(gemv_blocks, choices_.thresholds_for(matrix.layout()).gemv_blocks);
      continue;
    }
    if (blend.x != nullptr) {
      Output& output = factor.output;
      device_.launch(device_.kernels().blend, plan_each_value(tokens, blend.width),
                     {blend, output.out, {}});
      output.addends = {output.out, output.addends.first};
    }
    const Held needed{name,
                      own.method,
                      own.kind == MatmulPlan::Kind::kWgmma,
                      is_stack ? factor.view.padded_rows() : 0,
                      factor.view.columns,
                      is_stack ? own.segment_tokens() : 0};
    if (std::exchange(held_, needed) != needed || name == 0) {
      if (is_stack) sort(x, routing, factor, own);
      quantize(x, pairs, factor, own);
    }
    launch(pairs, factor, own);
  }
  if (parts == 0) return;
  const Launch shape = plan_gemv(gemv, parts, gemv_blocks * device_.info().multiprocessors);
  gemv_.emplace(shape, gemv);
}

void Multiplier::finish() {
  if (const auto gemv = std::exchange(gemv_, {}))
    device_.launch(device_.kernels().gemv, gemv->first, gemv->second);
}

bool Multiplier::finish_with(const RouteArguments& route, int32_t* counter) {
  if (!gemv_) return false;
  auto& [shape, gemv] = *gemv_;
  shape.shared_bytes = std::max(shape.shared_bytes, route.shared_bytes());
  gemv.counter = counter;
  gemv.blocks = static_cast<int>(shape.grid.x * shape.grid.y);
  gemv.route = route;
  finish();
  return true;
}

void Multiplier::multiply(const Matrix& matrix, const float* x, int64_t tokens, float* out) {
  const MatrixView& view = matrix.view();
  const Factor factor{&matrix, view, {out, view.rows, view.rows}};
  start({{x, view.columns}}, tokens, {&factor, 1});
  finish();
}

}  // namespace tileq::cuda
