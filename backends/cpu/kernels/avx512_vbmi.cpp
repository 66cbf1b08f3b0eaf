#ifdef __x86_64__

#include "backends/cpu/kernels/prelude.h"
#include "base/simd/avx512.h"

TILEQ_BEGIN_AVX512
#include "backends/cpu/kernels/layouts.h"
TILEQ_END_TARGET

namespace tileq::cpu {

Unpackers avx512_vbmi_unpackers(const PanelLayout& layout) {
  if (!layout.has_table) return avx512_kernels().unpackers(layout);
  return find_unpackers<simd::Avx512Vbmi, true>(layout);
}

}  // namespace tileq::cpu

#endif
