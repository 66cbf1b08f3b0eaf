#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/delta_chunks.h"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/gram.h"
#include "backends/cuda/kernels/instruments.h"
#include "backends/cuda/kernels/latent.h"
#include "backends/cuda/kernels/matmuls.h"
#include "backends/cuda/kernels/quantize.h"
#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/kernels/rows.h"

namespace tileq::cuda::TILEQ_TARGET {
namespace {

Kernel<DeltaRuleArguments> delta_rule_kernel(int key_size) {
  return key_size <= 128 ? kernel_of<DeltaRule<128>>() : kernel_of<DeltaRule<kMaxDeltaHeadSize>>();
}

template <template <int> class Code>
Kernel<AttentionArguments> for_heads_of(int padded_size) {
  if (padded_size == 64) return kernel_of<Code<64>>();
  if (padded_size == 128) return kernel_of<Code<128>>();
  return padded_size == 256 ? kernel_of<Code<256>>() : kernel_of<Code<kMaxHeadSize>>();
}

}  // namespace

KernelTable kernel_table() {
  return {.quantize = kernel_of<Quantize>(),
          .gemv = gemv_kernel(),
          .direct = direct_kernel,
          .folded = folded_kernel(),
          .halves = half_kernel,
          .wgmma = wgmma_kernel(),
          .route = kernel_of<Route>(),
          .given_route = kernel_of<EachValue<GivenRoute>>(),
          .sort_pairs = kernel_of<SortPairs>(),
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
          .store_in_cache = for_heads_of<StoreInCache>,
          .attend = for_heads_of<Attend>,
          .merge_attention = kernel_of<MergeAttention>(),
          .gram = kernel_of<AddToGram>(),
          .dequantize = kernel_of<Dequantize>(),
          .relay = kernel_of<Relay>(),
          .spin = kernel_of<Spin>(),
          .probe = kernel_of<Probe>()};
}

}  // namespace tileq::cuda::TILEQ_TARGET
