#ifdef __x86_64__

#include "base/simd/avx512.h"
#include "quants/search/kernels.h"

TILEQ_BEGIN_AVX512
#include "quants/search/vector_kernels.h"

const tileq::search::Kernels tileq::search::kAvx512Kernels = kVectorKernels<simd::Avx512>;
TILEQ_END_TARGET

#endif
