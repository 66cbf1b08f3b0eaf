#ifdef __x86_64__

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/simd/avx2.h"
#include "base/simd/isa_table.h"
#include "quants/search/codewords/trial.h"

TILEQ_BEGIN_AVX2
#include "quants/search/vector_kernels.h"
TILEQ_END_TARGET

namespace tileq::search {

template <>
Kernels kernels_of<isa_named("avx2")>(int cells) {
  return vector_kernels<simd::Avx2>(cells);
}

}  // namespace tileq::search

#endif
