#ifdef __x86_64__

#include "base/simd/avx_vnni.h"

#include "backends/cpu/kernels/prelude.h"

TILEQ_BEGIN_AVX2
#include "backends/cpu/kernels/vector_kernels.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("avx-vnni")>() {
  return with_floats(kInt8Kernels<simd::AvxVnni>, kernels_of<isa_named("avx2")>().floats);
}

template <>
Kernels kernels_of<isa_named("avx-vnni-evex")>() {
  return with_floats(kInt8Kernels<simd::AvxVnniEvex, simd::AvxVnni>,
                     kernels_of<isa_named("avx2")>().floats);
}

}  // namespace tileq::cpu

#endif
