// The kernel for few tokens. Each unpacked vector is used at once, by every token, and the weights
// are exact. Activations have a scale for each slice.
#pragma once

#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/unpacker.h"

namespace tileq::cpu {

template <class S, PanelLayout kLayout>
inline constexpr int kDirectTokens = std::min(S::kRegisters / 4, few_tokens(kLayout));

// One token takes a group's shift with fewer instructions in what its sums start from than in the
// values. Levels::offset is a power of two, so the usual start tells the sum of the activations.
template <class S, PanelLayout kLayout, int kTokens>
struct ShiftedStarts {
  static constexpr bool kUsed =
      kTokens == 1 && kLayout.shift_weights == kLayout.group_weights && !S::kSignedDots;

  TILEQ_INLINE ShiftedStarts(const ActivationSpan& x, int shift) {
    using Word = std::conditional_t<S::kSplitSums, int16_t, int32_t>;
    constexpr int kOffsetBits = std::bit_width(static_cast<unsigned>(kLayout.largest_level));
    constexpr size_t kBytes = 4 * kSpanWeights / direct_chain_weights(kLayout, S::kSplitSums);
    for (size_t at = 0; kUsed && at < kBytes; at += sizeof(Word)) {
      const auto start = load_as<Word>(reinterpret_cast<const uint8_t*>(x.starts.data()) + at);
      store_as(bytes + at, static_cast<Word>(start - (start >> kOffsetBits) * shift));
    }
  }
  TILEQ_INLINE int32_t operator[](int64_t chain) const {
    return load_as<int32_t>(bytes + 4 * chain);
  }

  uint8_t bytes[sizeof(ActivationSpan::starts)];
};

// Adds one slice's products to `sums`, which still lack the scale of its span or uniform group.
template <class S, PanelLayout kLayout, int kTokens>
TILEQ_INLINE void multiply_slice(const Unpacker<S, kLayout>& weights,
                                 const typename Unpacker<S, kLayout>::Slice& codes,
                                 const ActivationSpan* x,
                                 const ShiftedStarts<S, kLayout, kTokens>& shifted,
                                 typename S::Floats (&sums)[kTokens]) {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  constexpr int kChainSteps = direct_chain_weights(kLayout, S::kSplitSums) / kStepWeights;
  constexpr int kChains = kSliceSteps / kChainSteps;
  // One token's dot products would all wait for each other.
  constexpr bool kForks = kTokens == 1 && kChains == 1 && !S::kSplitSums;
  constexpr bool kShiftsStart = ShiftedStarts<S, kLayout, kTokens>::kUsed;
  const int slice = codes.index;
  const int64_t u = slice;
  // Widening split sums multiplies them for free. Otherwise floats multiply faster than int32s do.
  constexpr bool kFloatTotals =
      (kLayout.has_integer_scales() && !S::kSplitSums) || kLayout.has_e4m3_scales();
  // It is loaded through a branch on its type, which is cheapest before any sums are live.
  const auto real_scale = kLayout.has_real_levels() ? weights.group_scale(slice) : Floats{};
  std::conditional_t<kFloatTotals, Floats, Ints> totals[kTokens] = {};
  TILEQ_UNROLL
  for (int chain = 0; chain < kChains; ++chain) {
    Ints partials[kTokens];
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) partials[t] = S::splat(x[t].starts[u * kChains + chain]);
    if constexpr (kShiftsStart) {
      partials[0] = weights.by_shift(slice, chain * kChainSteps, partials[0],
                                     S::splat(shifted[u * kChains + chain]));
    }
    Ints second{};
    TILEQ_UNROLL
    for (int i = 0; i < kChainSteps; ++i) {
      const int step = chain * kChainSteps + i;
      const Ints values =
          kShiftsStart ? weights.unshifted(codes, step) : weights.values(codes, step);
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const auto four = load_as<int32_t>(&x[t].values[(u * kSliceSteps + step) * kStepWeights]);
        Ints& partial = kForks && i % 2 == 1 ? second : partials[t];
        partial = S::dot_step(partial, values, S::splat(four));
      }
    }
    if constexpr (kForks) partials[0] += second;
    const int group = weights.group_of(slice, chain * kChainSteps);
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      if constexpr (kFloatTotals) {
        const Floats sum = S::to_floats(S::widen(partials[t]));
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
    auto scale = S::splat(x[t].scales[slice]);
    if constexpr (kLayout.scale_kind == ScaleKind::kHalfPerGroup || kLayout.has_power_scales())
      scale *= weights.group_scale(slice);
    if constexpr (kLayout.has_real_levels()) scale *= real_scale;
    sums[t] = S::fma(__builtin_convertvector(totals[t], Floats), scale, sums[t]);
  }
}

template <class S, PanelLayout kLayout, int kTokens>
TILEQ_INLINE void multiply_slices(const Unpacker<S, kLayout>& weights, int slice, int end,
                                  Lookahead& lookahead, const ActivationSpan* x,
                                  const ShiftedStarts<S, kLayout, kTokens>& shifted,
                                  typename S::Floats (&sums)[kTokens]) {
  // Each slice of each vector asks for its part of the next span, float groups included.
  constexpr int kFetchLines =
      ceil_div(kLayout.panel_bytes(kSpanSlices, kLayout.has_float_groups() ? 256 : 0),
               kSpanSlices * kBlockRows / S::kLanes);
  // Permuting a book is a long series of waits, which the slice before can fill: 15% on Zen 4.
  if constexpr (kTokens == 1 && kLayout.has_book && S::kTableBytes == 64) {
    auto codes = weights.read(slice);
#pragma GCC unroll 1
    for (++slice; slice < end; ++slice) {
      lookahead.fetch(kFetchLines);
      const auto next = weights.read(slice);
      multiply_slice<S, kLayout, kTokens>(weights, codes, x, shifted, sums);
      codes = next;
    }
    lookahead.fetch(kFetchLines);
    return multiply_slice<S, kLayout, kTokens>(weights, codes, x, shifted, sums);
  }
  // Narrow codes would ask for each line several times.
  constexpr int kFetchSlices =
      kLayout.has_whole_spans() ? std::bit_floor(std::max(64U / kFetchLines, 1U)) : 1;
#pragma GCC unroll 1
  for (; slice < end; ++slice) {
    if (slice % kFetchSlices == 0) lookahead.fetch(kFetchSlices * kFetchLines);
    multiply_slice<S, kLayout, kTokens>(weights, weights.read(slice), x, shifted, sums);
  }
}

template <class S, PanelLayout kLayout, int kTokens>
void multiply_direct(const Block& block, int64_t first, const ActivationSpan* x, int tokens,
                     float* sums, const Lookahead& ahead) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) {
      return multiply_direct<S, kLayout, kTokens - 1>(block, first, x, tokens, sums, ahead);
    }
  }
  Lookahead lookahead = ahead;
  const ShiftedStarts<S, kLayout, kTokens> shifted(*x, block.levels->shift);
  for (int row = block.first_row; row < block.end_row; row += S::kLanes) {
    const Unpacker<S, kLayout> weights(block, first, row);
    typename S::Floats span_sums[kTokens] = {};
    const int slices = weights.slices();
    // Beside a table, AVX2 has no registers for a float group's own sums.
    if constexpr (kLayout.has_uniform_groups()) {
      for (int slice = 0; slice < slices; slice += weights.group_slices()) {
        typename S::Floats group_sums[kTokens] = {};
        const int group_end = std::min(slices, slice + weights.group_slices());
        multiply_slices<S, kLayout, kTokens>(weights, slice, group_end, lookahead, x, shifted,
                                             group_sums);
        const auto scale = weights.group_scale(slice);
        TILEQ_UNROLL
        for (int t = 0; t < kTokens; ++t) span_sums[t] = S::fma(group_sums[t], scale, span_sums[t]);
      }
    } else {
      multiply_slices<S, kLayout, kTokens>(weights, 0, slices, lookahead, x, shifted, span_sums);
    }
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) span_sums[t] *= weights.scale();
    const int groups = weights.has_minimums() ? weights.group_of(slices, 0) : 0;
    for (int group = 0; group < groups; group += weights.group_slices()) {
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

}  // namespace tileq::cpu
