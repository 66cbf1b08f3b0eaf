// The kernels, as compiled for one kind of device.
#pragma once

#include "backends/cuda/latent_arguments.h"
#include "backends/cuda/matmul_arguments.h"
#include "backends/cuda/recurrent_arguments.h"

namespace tileq::cuda {

struct KernelCode {
  const char* name = nullptr;
  const void* entry = nullptr;
  int most_threads = 0;
};

template <class Arguments>
struct Kernel : KernelCode {};

struct KernelTable {
  Kernel<QuantizeArguments> quantize;
  Kernel<GemvArguments> gemv;
  // For up to kFewTokens tokens, or else most_tokens(). There is no folded kernel for few.
  Kernel<MatmulArguments> (*direct)(const Layout& layout, bool few);
  Kernel<MatmulArguments> folded;
  Kernel<MatmulArguments> (*halves)(bool few);
  Kernel<MatmulArguments> wgmma;

  Kernel<RouteArguments> route;
  Kernel<GivenRouteArguments> given_route;
  Kernel<SortArguments> sort_pairs;
  Kernel<BlendArguments> blend;

  Kernel<ConvolutionArguments> convolve;
  Kernel<ConvolutionArguments> keep_history;
  Kernel<DeltaRuleArguments> (*delta_rule)(int key_size);
  Kernel<DeltaRuleArguments> prepare_delta_chunks;
  Kernel<DeltaRuleArguments> scan_delta_chunks;
  Kernel<GateRowsArguments> gate_rows;
  Kernel<LatentArguments> store_latent;
  Kernel<LatentArguments> attend_to_latents;

  Kernel<EmbedArguments> embed;
  Kernel<NormArguments> norm;
  Kernel<MapArguments> map;
  Kernel<CopyArguments> copy;
  Kernel<ConcatArguments> concat;
  Kernel<GatherArguments> gather;
  Kernel<AnglesArguments> angles;
  Kernel<RopeArguments> rope;
  Kernel<AttentionArguments> (*store_in_cache)(int padded_size);
  Kernel<AttentionArguments> (*attend)(int padded_size);
  Kernel<SplitSums> merge_attention;
  Kernel<GramArguments> gram;

  Kernel<DequantizeArguments> dequantize;
  Kernel<RelayArguments> relay;
  Kernel<SpinArguments> spin;
  Kernel<ProbeArguments> probe;
};

namespace hardware {
KernelTable kernel_table();
}
namespace emulator {
KernelTable kernel_table();
}

}  // namespace tileq::cuda
