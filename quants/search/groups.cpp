#include "quants/search/groups.h"

#include <cmath>

#include "base/half.h"
#include "base/simd/scalar.h"
#include "quants/search/vector_kernels.h"

namespace tileq::search {
namespace {

Kernels kernels_for([[maybe_unused]] Isa isa, int cells) {
#ifdef __x86_64__
  if (isa >= Isa::kAvx512) return avx512_kernels(cells);
  if (isa >= Isa::kAvx2) return avx2_kernels(cells);
#endif
  return vector_kernels<simd::Scalar>(cells);
}

}  // namespace

Settings::Settings(const Coding& source, int effort, Isa isa)
    : coding(source), rounding(source), kernels(kernels_for(isa, rounding.cells)) {
  // The error changes character when the outermost weight moves about a third of a gap.
  step = (rounding.highest - rounding.lowest) /
         static_cast<float>(std::max(coding.last_code(), 1)) / static_cast<float>(effort + 3);
  const int reach = 2 * effort + 2;
  // Each reach is for about as many candidates, but 8-bit scales repay more.
  if (!coding.has_integer_scales()) {
    free_reach = 2 * reach;
  } else if (coding.has_minimums()) {
    free_reach = reach;
    integer_reach = reach / 2;
  } else {
    integer_reach = coding.shift == 0           ? 2 * reach
                    : coding.scales.count > 128 ? 3 * reach / 2
                                                : reach;
  }
  integer_reach = std::min(integer_reach, coding.scales.count / 2);
  feedback_reach = std::max(integer_reach, reach);
  block_scale_trials = std::array{1, 1, 3, 5}[effort];
}

// Subnormal halves are coarse. Rounding one down would clip the weights, so it is rounded up. But a
// table has no level at zero, so weights far below its finest spacing are closer to a zero scale.
float Settings::storable(float scale) const {
  if (coding.scale_kind == ScaleKind::kFloatPerRow) return scale;
  const float size = std::min(std::fabs(scale), kMaxHalf);
  if (size < 0x1p-27F && !coding.table.empty() && !coding.has_integer_scales()) return 0;
  const float stored =
      size < 0x1p-14F ? std::ceil(size * 0x1p24F) * 0x1p-24F : to_float(to_half(size));
  return std::copysign(stored, scale);
}

}  // namespace tileq::search
