#ifdef __x86_64__

#include "base/simd/avx2.h"

#include "backends/cpu/kernels/prelude.h"

TILEQ_BEGIN_AVX2
#include "backends/cpu/kernels/vector_kernels.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("avx2")>() {
  return kVectorKernels<simd::Avx2>;
}

}  // namespace tileq::cpu

#endif
