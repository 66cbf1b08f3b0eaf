#ifdef __aarch64__

#include "backends/cpu/kernels/prelude.h"
#include "base/simd/neon.h"

TILEQ_BEGIN_NEON
#include "backends/cpu/kernels/pair_product.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("neon-i8mm")>() {
  Kernels kernels = kernels_of<isa_named("neon")>();
  kernels.multiply_tile = PairProduct<simd::NeonI8mm>::multiply;
  kernels.spin_multipliers = PairProduct<simd::NeonI8mm>::spin;
  return kernels;
}

}  // namespace tileq::cpu

#endif
