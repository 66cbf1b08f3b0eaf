#include "quants/search/groups.h"

#include <cmath>

#include "base/half.h"
#include "base/simd/isa_table.h"

namespace tileq::search {
namespace {

Kernels kernels_for(Isa isa, int cells) {
  return dispatch(isa,
                  []<Isa kIsa>() { return &kernels_of<isa_named(row_of(kIsa).search)>; })(cells);
}

}  // namespace

Settings::Settings(const Format& format, int effort, Isa isa)
    : coding(format.coding),
      scales(coding.integer_scales()),
      first_scale_code(format.encoder_limits.first_scale_code),
      zero_code(coding.zero_code()),
      largest_level(coding.largest_level()),
      shift(coding.shift()),
      largest_minimum(coding.get<IntegerMinimums>().largest),
      rounding(coding, format.encoder_limits.first_code),
      kernels(kernels_for(isa, rounding.cells)) {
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
    integer_reach = shift == 0 ? 2 * reach : scales.count > 128 ? 3 * reach / 2 : reach;
  }
  integer_reach = std::min(integer_reach, scales.count / 2);
  feedback_reach = std::max(integer_reach, reach);
  block_scale_trials = std::array{1, 1, 3, 5}[effort];
}

// Subnormal halves are coarse. Rounding one down would clip the weights, so it is rounded up. But a
// table has no level at zero, so weights far below its finest spacing are closer to a zero scale.
float Settings::storable(float scale) const {
  if (coding.has<RowScales>()) return scale;
  const float size = std::min(std::fabs(scale), kMaxHalf);
  if (size < 0x1p-27F && coding.has_table() && !coding.has_integer_scales()) return 0;
  const float stored =
      size < 0x1p-14F ? std::ceil(size * 0x1p24F) * 0x1p-24F : to_float(to_half(size));
  return std::copysign(stored, scale);
}

}  // namespace tileq::search
