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
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  constexpr int kChainSteps = direct_chain_weights(kLayout, S::kSplitSums) / kStepWeights;
  constexpr int kChains = kUnitSteps / kChainSteps;
  const int64_t u = unit;
  // Widening split sums multiplies them for free. Otherwise floats multiply faster than int32s do.
  constexpr bool kFloatTotals = kLayout.has_integer_scales() && !S::kSplitSums;
  // It is loaded through a branch on its type, which is cheapest before any sums are live.
  const auto real_scale = kLayout.has_real_levels() ? weights.group_scale(unit) : Floats{};
  std::conditional_t<kFloatTotals, Floats, Ints> totals[kTokens] = {};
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
    const int group = weights.group_of(unit, chain * kChainSteps);
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      if constexpr (kFloatTotals) {
        const Floats sum = S::to_floats(partials[t]);
        const Floats scale = weights.group_scale(group);
        totals[t] = chain == 0 ? sum * scale : S::fma(sum, scale, totals[t]);
      } else if constexpr (kLayout.has_integer_scales()) {
        totals[t] += S::widen(partials[t], weights.multiplier(group));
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
    sums[t] = S::fma(__builtin_convertvector(totals[t], Floats), scale, sums[t]);
  }
}

template <class S, PanelLayout kLayout, int kTokens>
TILEQ_INLINE void multiply_units(const Unpacker<S, kLayout>& weights, int unit, int end,
                                 Lookahead& lookahead, const ActivationSpan* x,
                                 typename S::Floats (&sums)[kTokens]) {
  // Each unit of each vector asks for its share of the next span, runs of scales included.
  constexpr int kShare = ceil_div(kLayout.panel_bytes(kSpanUnits, kLayout.has_runs() ? 256 : 0),
                                  kSpanUnits * kBlockRows / S::kLanes);
#pragma GCC unroll 1
  for (; unit < end; ++unit) {
    lookahead.fetch(kShare);
    multiply_unit<S, kLayout, kTokens>(weights, unit, x, sums);
  }
}

template <class S, PanelLayout kLayout, int kTokens>
void multiply_direct(const Block& block, const ActivationSpan* x, int64_t stride, int tokens,
                     float* sums) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) {
      return multiply_direct<S, kLayout, kTokens - 1>(block, x, stride, tokens, sums);
    }
  }
  for (int64_t first = 0; first < block.columns; first += kSpanWeights, x += stride) {
    Lookahead lookahead = block.after(first);
    for (int row = 0; row < kBlockRows; row += S::kLanes) {
      const Unpacker<S, kLayout> weights(block, first, row);
      typename S::Floats span_sums[kTokens] = {};
      const int units = weights.units();
      // Beside a table, AVX2 has no registers for a run's own sums.
      if constexpr (kLayout.has_uniform_runs()) {
        for (int unit = 0; unit < units; unit += weights.run_units()) {
          typename S::Floats run_sums[kTokens] = {};
          const int run_end = std::min(units, unit + weights.run_units());
          multiply_units<S, kLayout, kTokens>(weights, unit, run_end, lookahead, x, run_sums);
          const auto scale = weights.group_scale(unit);
          TILEQ_UNROLL
          for (int t = 0; t < kTokens; ++t) span_sums[t] = S::fma(run_sums[t], scale, span_sums[t]);
        }
      } else {
        multiply_units<S, kLayout, kTokens>(weights, 0, units, lookahead, x, span_sums);
      }
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) span_sums[t] *= weights.scale();
      const int groups = weights.has_minimums() ? weights.group_of(units, 0) : 0;
      for (int group = 0; group < groups; group += weights.run_units()) {
        const auto negated = -weights.minimum(group);
        TILEQ_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          span_sums[t] = S::fma(negated, S::splat(x[t].sums[group]), span_sums[t]);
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
