#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// The smallest scale at which AVX2's 16-bit sums are safe for any weights. Two neighbouring
// products of bytes up to 255 must not saturate, and each half of a chain, with levels up to 128
// (63 in a chain of 32), must end within range. The limits leave room for rounding, and are
// multiples of the number of terms, so equal activations stay exact.
template <class S>
float guarded_scale(const float* x, int count, int chain_weights) {
  typename S::Floats pairs{};
  typename S::Floats halves{};
  for (int chain = 0; chain < count; chain += chain_weights) {
    typename S::Floats sizes{};
    for (int i = chain; i < chain + chain_weights; i += S::kLanes) {
      const auto value = S::load(x + i);
      pairs = S::max(pairs, S::abs(value + S::swap_1(value)));
      sizes += S::abs(value);
    }
    sizes += S::swap_1(sizes);
    halves = S::max(halves, sizes + S::swap_4(sizes));
  }
  const float per_limit = chain_weights == 8    ? 1.0F / 252
                          : chain_weights == 16 ? 1.0F / 248
                                                : 1.0F / 512;
  return S::max_lane(S::max(pairs * (1.0F / 126), halves * per_limit));
}

// A NaN counts as infinite.
template <class S>
TILEQ_INLINE typename S::Floats load_sizes(const float* x) {
  return S::min(S::abs(S::load(x)), S::splat(std::numeric_limits<float>::infinity()));
}

template <class S>
void choose_scales(const ActivationSpec& spec, const float* x, int count, ActivationSpan& out) {
  for (int first = 0, piece = 0; first < count; first += spec.scale_weights, ++piece) {
    const int end = std::min(count, first + spec.scale_weights);
    typename S::Floats largest{};
    // A slice at a time, which shortens the chain of maxima.
    for (int slice = first; slice < end; slice += kSliceWeights) {
      auto own = load_sizes<S>(x + slice);
      TILEQ_UNROLL
      for (int i = S::kLanes; i < kSliceWeights; i += S::kLanes)
        own = S::max(own, load_sizes<S>(x + slice + i));
      largest = S::max(largest, own);
    }
    float scale = S::max_lane(largest) / 127;
    if constexpr (S::kSplitSums) {
      if (spec.guarded) {
        scale = std::max(scale, guarded_scale<S>(x + first, end - first, spec.chain_weights));
      }
    }
    out.scales[piece] = scale;
  }
}

template <class S>
void round_activations(const ActivationSpec& spec, const float* x, int count, ActivationSpan& out) {
  for (int first = 0, piece = 0; first < count; first += spec.scale_weights, ++piece) {
    const float scale = out.scales[piece];
    const float inverse = scale < std::numeric_limits<float>::min() ? 0 : 1 / scale;
    const int end = std::min(count, first + spec.scale_weights);
    for (int i = first; i < end; i += S::kLanes) {
      S::store_signed_bytes(&out.values[i], S::round(S::load(x + i) * inverse));
    }
  }
}

// Sums neighbours in pairs, in place, until each of the first entries is the sum of `count`.
template <class S, int kEntries = kSpanSteps>
TILEQ_INLINE void sum_pairwise(int32_t (&sums)[kSpanSteps], int count) {
  if constexpr (kEntries > 1) {
    if (count == 1) return;
    int32_t pairs[kEntries / 2];
    for (int64_t i = 0; i < kEntries / 2; ++i) pairs[i] = sums[2 * i] + sums[2 * i + 1];
    std::memcpy(sums, pairs, sizeof(pairs));
    sum_pairwise<S, kEntries / 2>(sums, count / 2);
  }
}

template <class S>
void sum_for_minimums(const ActivationSpec& spec, const int32_t (&step_sums)[kSpanSteps], int count,
                      ActivationSpan& out) {
  int32_t sums[kSpanSteps];
  std::memcpy(sums, step_sums, sizeof(sums));
  const int size = std::min(spec.sum_weights, kSliceWeights);
  sum_pairwise<S>(sums, size / kStepWeights);
  const int scale_bits = std::countr_zero(static_cast<unsigned>(spec.scale_weights));
  const int sum_bits = std::countr_zero(static_cast<unsigned>(spec.sum_weights));
  out.sums = {};
  for (int first = 0, g = 0; first < count; first += size, ++g) {
    const int low = static_cast<int16_t>(sums[g]);
    const int sum = S::kSplitSums ? low + ((sums[g] - low) >> 16) : sums[g];
    out.sums[first >> sum_bits] += out.scales[first >> scale_bits] * static_cast<float>(sum);
  }
}

template <class S>
void quantize(const ActivationSpec& spec, const float* x, int count, ActivationSpan& out) {
  round_activations<S>(spec, x, count, out);
  if (count < kSpanWeights) std::memset(out.values.data() + count, 0, kSpanWeights - count);

  // Split sums are held as low + 65536 * high, so that they add like any other.
  int32_t sums[kSpanSteps];
  for (int64_t s = 0; s < kSpanSteps; s += S::kLanes) {
    const auto values = S::load_ints(&out.values[s * kStepWeights]);
    const auto sum = S::dot_step(typename S::Ints{}, S::splat(0x01010101), values);
    S::store_ints(sums + s, S::kSplitSums ? sum - ((sum & 0x8000) << 1) : sum);
  }
  if (spec.sum_weights != 0) sum_for_minimums<S>(spec, sums, count, out);
  sum_pairwise<S>(sums, spec.chain_weights / kStepWeights);
  const int offset = spec.offset;
  const int32_t bias = spec.biased ? kSumBias : 0;
  for (size_t chain = 0; chain < out.starts.size(); ++chain) {
    if constexpr (S::kSplitSums) {
      const int low = static_cast<int16_t>(sums[chain]);
      const int high = (sums[chain] - low) >> 16;
      out.starts[chain] = ((-offset * low) & 0xFFFF) | ((-offset * high) << 16);
    } else {
      out.starts[chain] = bias - offset * sums[chain];
    }
  }
}

}  // namespace tileq::cpu
