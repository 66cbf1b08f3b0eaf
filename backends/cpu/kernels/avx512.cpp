#ifdef __x86_64__

#include "base/simd/avx512.h"

#include "backends/cpu/kernels/prelude.h"

TILEQ_BEGIN_AVX512
#include "backends/cpu/kernels/vector_kernels.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("avx512")>() {
  return kVectorKernels<simd::Avx512>;
}

}  // namespace tileq::cpu

#endif
