#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/delta_chunks.h"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/instruments.h"
#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/kernels/layouts.h"
#include "backends/cuda/kernels/output.h"
#include "backends/cuda/kernels/quantize.h"
#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/kernels/rows.h"

namespace tileq::cuda::TILEQ_TARGET {
namespace {

struct Dequantizers {
  template <class L>
  using Code = Dequantize<L>;
  static constexpr bool serves(const Layout& layout) { return layout.is_coded(); }
};

Kernel<DeltaRuleArguments> delta_rule_kernel(int key_size) {
  return key_size <= 128 ? kernel_of<DeltaRule<128>>() : kernel_of<DeltaRule<kMaxDeltaHeadSize>>();
}

Kernel<AttentionArguments> attention_kernel(int padded_size) {
  if (padded_size == 64) return kernel_of<Attend<64>>();
  if (padded_size == 128) return kernel_of<Attend<128>>();
  return padded_size == 256 ? kernel_of<Attend<256>>() : kernel_of<Attend<kMaxHeadSize>>();
}

}  // namespace

KernelTable kernel_table() {
  return {.quantize = kernel_of<Quantize>(),
          .gemv = gemv_kernel,
          .direct = direct_kernel,
          .folded = folded_kernel,
          .halves = half_kernel,
          .add_partial_sums = kernel_of<AddPartialSums>(),
          .branch = AllCodewords::branch_of,
          .route = kernel_of<Route>(),
          .given_route = kernel_of<EachValue<GivenRoute>>(),
          .sort_pairs = kernel_of<SortPairs>(),
          .add_expert_bias = kernel_of<EachValue<AddExpertBias>>(),
          .blend = kernel_of<EachValue<Blend>>(),
          .convolve = kernel_of<EachValue<Convolve>>(),
          .keep_history = kernel_of<EachValue<KeepHistory>>(),
          .delta_rule = delta_rule_kernel,
          .prepare_delta_chunks = kernel_of<delta::PrepareChunks>(),
          .scan_delta_chunks = kernel_of<delta::ScanChunks>(),
          .gate_rows = kernel_of<GateRows>(),
          .store_latent = kernel_of<StoreLatent>(),
          .attend_to_latents = kernel_of<AttendToLatents>(),
          .embed = kernel_of<EachValue<Embed>>(),
          .norm = kernel_of<Norm>(),
          .map = kernel_of<EachValue<Map>>(),
          .copy = kernel_of<EachValue<Copy>>(),
          .concat = kernel_of<EachValue<Concat>>(),
          .gather = kernel_of<EachValue<Gather>>(),
          .angles = kernel_of<EachValue<Angles>>(),
          .rope = kernel_of<EachValue<Rope>>(),
          .store_in_cache = kernel_of<StoreInCache>(),
          .attend = attention_kernel,
          .merge_attention = kernel_of<EachValue<MergeAttention>>(),
          .dequantize = find_kernel<Dequantizers, DequantizeArguments>,
          .spin = kernel_of<Spin>(),
          .probe = kernel_of<Probe>()};
}

}  // namespace tileq::cuda::TILEQ_TARGET
