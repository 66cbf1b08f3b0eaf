// Included inside a target region: see base/simd/target.h.
#pragma once

#include "quants/search/moments.h"

namespace tileq::search {

template <class S>
Moments measure_moments(std::span<const Column> columns, const Rounding& rounding,
                        const Lanes& inverse, const Lanes& bias) {
  const auto lowest = S::splat(rounding.lowest);
  const auto highest = S::splat(rounding.highest);
  Moments moments;
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
    const auto factor = S::load(&inverse[lane]);
    const auto offset = S::load(&bias[lane]);
    typename S::Floats q_sum{};
    typename S::Floats qq_sum{};
    typename S::Floats xq_sum{};
    for (const Column& column : columns) {
      const auto value =
          S::min(S::max(S::load(&column.x[lane]) * factor + offset, lowest), highest);
      const auto q = rounding.evenly_spaced
                         ? S::to_floats(S::round(value))
                         : S::gather(rounding.levels.data(),
                                     S::truncate(value * 2.0F + Rounding::kCells / 2.0F));
      const auto wq = S::load(&column.w[lane]) * q;
      q_sum += wq;
      qq_sum += wq * q;
      xq_sum += S::load(&column.wx[lane]) * q;
    }
    S::store(&moments.q[lane], q_sum);
    S::store(&moments.qq[lane], qq_sum);
    S::store(&moments.xq[lane], xq_sum);
  }
  return moments;
}

}  // namespace tileq::search
