#ifdef __x86_64__

#include <algorithm>
#include <limits>
#include <utility>

#include "base/simd/avx512.h"
#include "quants/search/groups.h"

TILEQ_BEGIN_AVX512
#include "quants/search/vector_kernels.h"

tileq::search::Kernels tileq::search::avx512_kernels(int cells) {
  return vector_kernels<simd::Avx512>(cells);
}
TILEQ_END_TARGET

#endif
