#ifdef __x86_64__

#include "base/simd/avx_vnni.h"

#include "backends/cpu/kernels/prelude.h"

TILEQ_BEGIN_AVX2
#include "backends/cpu/kernels/vector_kernels.h"
TILEQ_END_TARGET

namespace tileq::cpu {

Kernels avx_vnni_kernels() { return kVectorKernels<simd::AvxVnni<false>, simd::Avx2>; }
Kernels avx_vnni_evex_kernels() { return kVectorKernels<simd::AvxVnni<true>, simd::Avx2>; }

}  // namespace tileq::cpu

#endif
