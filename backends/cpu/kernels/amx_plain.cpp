#include "backends/cpu/kernels/matrix_unit.h"
#include "base/simd/scalar.h"

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("amx-plain")>() {
  return with_matrix_unit(kernels_of<Isa::kScalar>(),
                          kMatrixUnitKernels<simd::Scalar, simd::PlainTiles>);
}

}  // namespace tileq::cpu
