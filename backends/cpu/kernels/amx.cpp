#ifdef __x86_64__

#include "backends/cpu/kernels/prelude.h"
#include "base/simd/amx_tiles.h"
#include "base/simd/avx512.h"

TILEQ_BEGIN_AVX512
#include "backends/cpu/kernels/matrix_unit.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("amx")>() {
  return with_matrix_unit(kernels_of<isa_named("avx512-vbmi")>(),
                          kMatrixUnitKernels<simd::Avx512, simd::AmxTiles>);
}

}  // namespace tileq::cpu

#endif
