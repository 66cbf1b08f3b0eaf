// Included inside a target region: see base/simd/target.h.
#pragma once

#include "base/simd/target.h"
#include "quants/search/kernels.h"

namespace tileq::search {

template <class S>
TILEQ_INLINE typename S::Floats nearest_level(const Rounding& rounding, typename S::Floats value) {
  value = S::min(S::max(value, S::splat(rounding.lowest)), S::splat(rounding.highest));
  if (rounding.evenly_spaced) return S::to_floats(S::round(value));
  const auto cell = S::truncate(value + value + Rounding::kCells / 2.0F);
  return S::to_floats(S::gather_bytes(rounding.levels.data(), cell));
}

template <class S>
Moments measure(std::span<const Column> columns, const Rounding& rounding, const Lanes& inverse,
                const Lanes& bias) {
  Moments moments;
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
    const auto factor = S::load(&inverse[lane]);
    const auto offset = S::load(&bias[lane]);
    typename S::Floats q_sum{};
    typename S::Floats qq_sum{};
    typename S::Floats xq_sum{};
    for (const Column& column : columns) {
      const auto q = nearest_level<S>(rounding, S::load(&column.x[lane]) * factor + offset);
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

template <class S>
void round_in_turn(std::span<const Column> columns, const Rounding& rounding,
                   const GroupPulls& pulls, const Lanes& scale, const Lanes& offset, Rounded& out) {
  using Floats = typename S::Floats;
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
    const Floats factor = S::load(&scale[lane]);
    const Floats addend = S::load(&offset[lane]);
    const Floats inverse = factor == 0.0F ? Floats{} : 1.0F / factor;
    Floats errors[kMaxGroupWeights];
    Floats cost{};
    for (size_t j = 0; j < columns.size(); ++j) {
      const Floats x = S::load(&columns[j].x[lane]) - addend;
      Floats target = x;
      for (size_t k = 0; k < j; ++k) target += errors[k] * pulls[j][k];
      const Floats level = nearest_level<S>(rounding, target * inverse);
      errors[j] = x - level * factor;
      const Floats left = target - level * factor;
      cost += S::load(&columns[j].w[lane]) * left * left;
      S::store(&out.levels[j][lane], level);
    }
    S::store(&out.cost[lane], cost);
  }
}

template <class S>
void pull(std::span<const Lanes> errors, const float* panel, Lanes* out) {
  constexpr int kAtOnce = S::kRegisters / 2;
  for (int lane = 0; lane < kGroupLanes; lane += S::kLanes) {
    for (int first = 0; first < Feedback::kPanelColumns; first += kAtOnce) {
      typename S::Floats sums[kAtOnce] = {};
      for (size_t k = 0; k < errors.size(); ++k) {
        const auto error = S::load(&errors[k][lane]);
        TILEQ_UNROLL
        for (int j = 0; j < kAtOnce; ++j)
          sums[j] += error * panel[k * Feedback::kPanelColumns + first + j];
      }
      TILEQ_UNROLL
      for (int j = 0; j < kAtOnce; ++j) S::store(&out[first + j][lane], sums[j]);
    }
  }
}

template <class S>
inline constexpr Kernels kVectorKernels = {measure<S>, round_in_turn<S>, pull<S>};

}  // namespace tileq::search
