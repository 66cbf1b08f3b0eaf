#ifdef __aarch64__

#include "base/simd/neon.h"

#include "backends/cpu/kernels/prelude.h"

TILEQ_BEGIN_NEON
#include "backends/cpu/kernels/vector_kernels.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("neon")>() {
  return kVectorKernels<simd::Neon>;
}

}  // namespace tileq::cpu

#endif
