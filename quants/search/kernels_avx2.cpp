#ifdef __x86_64__

#include <algorithm>
#include <limits>
#include <utility>

#include "base/simd/avx2.h"
#include "quants/search/groups.h"

TILEQ_BEGIN_AVX2
#include "quants/search/vector_kernels.h"

tileq::search::Kernels tileq::search::avx2_kernels(int cells) {
  return vector_kernels<simd::Avx2>(cells);
}
TILEQ_END_TARGET

#endif
