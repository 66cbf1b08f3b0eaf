#ifdef __x86_64__

#include "base/simd/avx2.h"
#include "quants/search/kernels.h"

TILEQ_BEGIN_AVX2
#include "quants/search/vector_kernels.h"

const tileq::search::Kernels tileq::search::kAvx2Kernels = kVectorKernels<simd::Avx2>;
TILEQ_END_TARGET

#endif
