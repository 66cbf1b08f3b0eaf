#ifdef __x86_64__

#include "backends/cpu/kernels/prelude.h"
#include "base/simd/avx512.h"

TILEQ_BEGIN_AVX512
#include "backends/cpu/kernels/bfloat_vectors.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("avx512-bf16")>() {
  Kernels kernels = kernels_of<isa_named("avx512-vbmi")>();
  kernels.traits.has_bfloat_dots = true;
  kernels.bfloats = kBfloatVectorKernels<simd::Avx512, simd::Avx512BfloatDots>;
  return kernels;
}

}  // namespace tileq::cpu

#endif
