// The kernel for few tokens. Each unpacked vector is used at once, by every token, and the weights
// are exact. Activations have a scale for each unit.
#pragma once

#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/unpacker.h"

namespace tileq::cpu {

template <class S>
inline constexpr int kDirectTokens = S::kRegisters / 4;

// Adds one unit's products to `sums`, which still lack the scale of its span or uniform run.
template <class S, PanelLayout kLayout, int kTokens>
TILEQ_INLINE void multiply_unit(const Unpacker<S, kLayout>& weights, int unit,
                                const ActivationSpan* x, typename S::Floats (&sums)[kTokens]) {
  using Ints = typename S::Ints;
  constexpr int kChainSteps = direct_chain_weights(kLayout, S::kSplitSums) / kStepWeights;
  constexpr int kChains = kUnitSteps / kChainSteps;
  const int64_t u = unit;
  // It is loaded through a branch on its type, which is cheapest before any sums are live.
  const auto real_scale =
      kLayout.has_real_levels() ? weights.group_scale(unit) : typename S::Floats{};
  Ints totals[kTokens] = {};
  TILEQ_UNROLL
  for (int chain = 0; chain < kChains; ++chain) {
    Ints partials[kTokens];
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) partials[t] = S::splat(x[t].starts[u * kChains + chain]);
    TILEQ_UNROLL
    for (int i = 0; i < kChainSteps; ++i) {
      const int step = chain * kChainSteps + i;
      const Ints values = weights.values(unit, step);
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const auto four = load_as<int32_t>(&x[t].values[(u * kUnitSteps + step) * kStepWeights]);
        partials[t] = S::dot_step(partials[t], values, S::splat(four));
      }
    }
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      if constexpr (kLayout.has_integer_scales()) {
        totals[t] +=
            S::widen(partials[t], weights.multiplier(weights.group_of(unit, chain * kChainSteps)));
      } else {
        totals[t] += S::widen(partials[t]);
      }
    }
  }
  TILEQ_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    auto scale = S::splat(x[t].scales[unit]);
    if constexpr (kLayout.scale_kind == ScaleKind::kHalfPerGroup)
      scale *= weights.group_scale(unit);
    if constexpr (kLayout.has_real_levels()) scale *= real_scale;
    sums[t] = S::fma(S::to_floats(totals[t]), scale, sums[t]);
  }
}

template <class S, PanelLayout kLayout, int kTokens>
TILEQ_INLINE void multiply_units(const Unpacker<S, kLayout>& weights, int unit, int end,
                                 bool prefetches, const ActivationSpan* x,
                                 typename S::Floats (&sums)[kTokens]) {
#pragma GCC unroll 1
  for (; unit < end; ++unit) {
    if (prefetches) weights.prefetch(unit, kPrefetchBytes);
    multiply_unit<S, kLayout, kTokens>(weights, unit, x, sums);
  }
}

template <class S, PanelLayout kLayout, int kTokens>
void multiply_direct(const Panel& panel, int64_t first, int64_t end, const ActivationSpan* x,
                     int64_t stride, int tokens, float* sums) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) {
      return multiply_direct<S, kLayout, kTokens - 1>(panel, first, end, x, stride, tokens, sums);
    }
  }
  for (; first < end; first += kSpanWeights, x += stride) {
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      const Unpacker<S, kLayout> weights(panel, first, row);
      typename S::Floats span_sums[kTokens] = {};
      const int units = weights.units();
      // Beside a table, AVX2 has no registers for a run's own sums.
      if constexpr (kLayout.has_uniform_runs()) {
        for (int unit = 0; unit < units; unit += weights.run_units()) {
          typename S::Floats run_sums[kTokens] = {};
          const int run_end = std::min(units, unit + weights.run_units());
          multiply_units<S, kLayout, kTokens>(weights, unit, run_end, row == 0, x, run_sums);
          const auto scale = weights.group_scale(unit);
          TILEQ_UNROLL
          for (int t = 0; t < kTokens; ++t) span_sums[t] = S::fma(run_sums[t], scale, span_sums[t]);
        }
      } else {
        multiply_units<S, kLayout, kTokens>(weights, 0, units, row == 0, x, span_sums);
      }
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) span_sums[t] *= weights.scale();
      for (int unit = 0; weights.has_minimums() && unit < units; unit += weights.run_units()) {
        const auto negated = -weights.minimum(unit);
        TILEQ_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          span_sums[t] = S::fma(negated, S::splat(x[t].sums[unit]), span_sums[t]);
        }
      }
      TILEQ_UNROLL
      for (int64_t t = 0; t < kTokens; ++t) {
        float* place = sums + t * kBlockRows + row;
        S::store(place, S::load(place) + span_sums[t]);
      }
    }
  }
}

}  // namespace tileq::cpu
