#ifdef __x86_64__

#include "base/simd/avx2.h"

#include "backends/cpu/kernels/prelude.h"

TILEQ_BEGIN_AVX2
#include "backends/cpu/kernels/ceilings.h"
#include "backends/cpu/kernels/layouts.h"
#include "backends/cpu/kernels/quantize.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/tile_product.h"
TILEQ_END_TARGET

namespace tileq::cpu {

Kernels avx2_kernels() {
  using S = simd::Avx2;
  return {Rows<S>::kKernels,      quantize<S>,         find_unpackers<S>, kDirectTokens<S>,
          multiply_tile<S, 2, 3>, spin_multipliers<S>, read_memory<S>};
}

}  // namespace tileq::cpu

#endif
