#include "base/simd/scalar.h"
#include "quants/search/vector_kernels.h"

namespace tileq::search {

template <>
Kernels kernels_of<Isa::kScalar>(int cells) {
  return vector_kernels<simd::Scalar>(cells);
}

}  // namespace tileq::search
