#ifdef __x86_64__

#include "base/simd/avx512.h"
#include "quants/search/moments.h"

TILEQ_BEGIN_AVX512
#include "quants/search/moments_kernel.h"

const tileq::search::MeasureMoments tileq::search::kAvx512Moments = measure_moments<simd::Avx512>;
TILEQ_END_TARGET

#endif
