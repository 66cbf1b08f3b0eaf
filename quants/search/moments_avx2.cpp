#ifdef __x86_64__

#include "base/simd/avx2.h"
#include "quants/search/moments.h"

TILEQ_BEGIN_AVX2
#include "quants/search/moments_kernel.h"

const tileq::search::MeasureMoments tileq::search::kAvx2Moments = measure_moments<simd::Avx2>;
TILEQ_END_TARGET

#endif
