#ifdef __x86_64__

#include "backends/cpu/kernels/prelude.h"
#include "base/simd/avx512.h"

TILEQ_BEGIN_AVX512
#include "backends/cpu/kernels/layouts.h"
TILEQ_END_TARGET

namespace tileq::cpu {

template <>
Kernels kernels_of<isa_named("avx512-vbmi")>() {
  Kernels kernels = kernels_of<isa_named("avx512")>();
  // Only layouts with a table or a codebook gain from VBMI.
  kernels.unpackers = [](const PanelLayout& layout) {
    if (!layout.looks_up()) return kernels_of<isa_named("avx512")>().unpackers(layout);
    return find_unpackers<simd::Avx512Vbmi, simd::Avx512Vbmi, true>(layout);
  };
  return kernels;
}

}  // namespace tileq::cpu

#endif
