// The kernel for few tokens. Each unpacked vector is used at once, by every token, and the weights
// are exact. Activations have a scale for each slice.
#pragma once

#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/unpacker.h"

namespace tileq::cpu {

template <class S, PanelLayout kLayout>
inline constexpr int kDirectTokens = std::min(S::kRegisters / 4, few_tokens(kLayout));

// A lone token takes several vectors of rows side by side. They share its activations, and each
// fills the others' waits: 12% on Zen 3. Codewords leave no registers for that.
template <class S>
constexpr int one_token_vectors(const PanelLayout& layout) {
  return layout.has_codewords() ? 1 : S::kLanes < kPanelRows ? 2 : kBlockRowPanels;
}

// Chosen on Zen 5, where wider codes do best with less. Row panels that are read in turn need a
// whole span fetched before the first begins.
template <class S>
constexpr int one_token_distance(const PanelLayout& layout) {
  const int best = layout.code_bits < 4 ? 2560 : layout.code_bits < 8 ? 2048 : 1024;
  const bool takes_block = one_token_vectors<S>(layout) * S::kLanes == kBlockRows;
  return takes_block ? best : std::max(best, usual_panel_bytes(layout));
}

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

// The sums of kTokens x kVectors in registers, over one span, for the rows from an unpacker's on.
template <class S, PanelLayout kLayout, int kTokens, int kVectors>
class DirectTile {
 public:
  using Starts = ShiftedStarts<S, kLayout, kTokens>;

  TILEQ_INLINE DirectTile(const Unpacker<S, kLayout>& weights, const ActivationSpan* x,
                          const Starts& shifted)
      : weights_(weights), x_(x), shifted_(shifted) {}

  // Adds them to `out`, which has kBlockRows floats for each token.
  TILEQ_INLINE void multiply(Lookahead& lookahead, float* out) const {
    Sums sums = {};
    const int slices = weights_.slices();
    // Beside a table, AVX2 has no registers for a float group's own sums.
    if constexpr (kLayout.has_uniform_groups()) {
      for (int slice = 0; slice < slices; slice += weights_.group_slices()) {
        Sums group_sums = {};
        multiply_slices(slice, std::min(slices, slice + weights_.group_slices()), lookahead,
                        group_sums);
        TILEQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats scale = weights(v).group_scale(slice);
          TILEQ_UNROLL
          for (int t = 0; t < kTokens; ++t)
            sums[v][t] = S::fma(group_sums[v][t], scale, sums[v][t]);
        }
      }
    } else {
      multiply_slices(0, slices, lookahead, sums);
    }
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      TILEQ_UNROLL
      for (Floats& sum : sums[v]) sum *= weights(v).scale();
    }
    if (weights_.has_minimums()) subtract_minimums(sums);
    TILEQ_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      TILEQ_UNROLL
      for (int64_t t = 0; t < kTokens; ++t) {
        float* place = out + t * kBlockRows + v * S::kLanes;
        S::store(place, S::load(place) + sums[v][t]);
      }
    }
  }

 private:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  using Sums = Floats[kVectors][kTokens];
  using Slices = std::array<typename Unpacker<S, kLayout>::Slice, kVectors>;

  static constexpr int kChainSteps = direct_chain_weights(kLayout, S::kSplitSums) / kStepWeights;
  static constexpr int kChains = kSliceSteps / kChainSteps;

  TILEQ_INLINE Unpacker<S, kLayout> weights(int v) const { return weights_.later(v * S::kLanes); }

  TILEQ_INLINE Slices read(int slice) const {
    Slices codes;
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) codes[v] = weights(v).read(slice);
    return codes;
  }

  TILEQ_INLINE void multiply_slices(int slice, int end, Lookahead& lookahead, Sums& sums) const {
    // Each slice of each tile asks for as much as it reads, float groups included.
    constexpr int kFetchBytes =
        ceil_div(usual_panel_bytes(kLayout), kSpanSlices * kBlockRows / (kVectors * S::kLanes));
    // Permuting a book is a long series of waits, which the slice before can fill: 15% on Zen 4.
    if constexpr (kTokens == 1 && kLayout.has_book && S::kTableBytes == 64) {
      Slices codes = read(slice);
#pragma GCC unroll 1
      for (++slice; slice < end; ++slice) {
        lookahead.fetch(kFetchBytes);
        const Slices next = read(slice);
        multiply_slice(codes, sums);
        codes = next;
      }
      lookahead.fetch(kFetchBytes);
      return multiply_slice(codes, sums);
    }
    // Narrow codes would ask for each line several times.
    constexpr int kFetchSlices =
        kLayout.has_whole_spans() ? std::bit_floor(std::max(64U / kFetchBytes, 1U)) : 1;
#pragma GCC unroll 1
    for (; slice < end; ++slice) {
      if (slice % kFetchSlices == 0) lookahead.fetch(kFetchSlices * kFetchBytes);
      multiply_slice(read(slice), sums);
    }
  }

  TILEQ_INLINE void multiply_chain(const Slices& codes, int chain,
                                   Ints (&partials)[kVectors][kTokens]) const {
    // One sum's dot products would all wait for each other.
    constexpr bool kForks = kVectors * kTokens == 1 && kChains == 1 && !S::kSplitSums;
    const int slice = codes[0].index;
    const int64_t u = slice;
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t)
        partials[v][t] = S::splat(x_[t].starts[u * kChains + chain]);
      if constexpr (Starts::kUsed) {
        partials[v][0] = weights(v).by_shift(slice, chain * kChainSteps, partials[v][0],
                                             S::splat(shifted_[u * kChains + chain]));
      }
    }
    Ints second{};
    TILEQ_UNROLL
    for (int i = 0; i < kChainSteps; ++i) {
      const int step = chain * kChainSteps + i;
      Ints values[kVectors];
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = Starts::kUsed ? weights(v).unshifted(codes[v], step)
                                  : weights(v).values(codes[v], step);
      }
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const auto four = load_as<int32_t>(&x_[t].values[(u * kSliceSteps + step) * kStepWeights]);
        TILEQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Ints& partial = kForks && i % 2 == 1 ? second : partials[v][t];
          partial = S::dot_step(partial, values[v], S::splat(four));
        }
      }
    }
    if constexpr (kForks) partials[0][0] += second;
  }

  // The sums still lack the scale of the slice's span or uniform group.
  TILEQ_INLINE void multiply_slice(const Slices& codes, Sums& sums) const {
    // Widening split sums multiplies them for free. Otherwise floats multiply faster than int32s
    // do.
    constexpr bool kFloatTotals =
        (kLayout.has_integer_scales() && !S::kSplitSums) || kLayout.has_e4m3_scales();
    const int slice = codes[0].index;
    // They are loaded through a branch on their type, which is cheapest before any sums are live.
    Floats real_scales[kVectors] = {};
    if constexpr (kLayout.has_real_levels()) {
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) real_scales[v] = weights(v).group_scale(slice);
    }
    std::conditional_t<kFloatTotals, Floats, Ints> totals[kVectors][kTokens] = {};
    TILEQ_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      Ints partials[kVectors][kTokens];
      multiply_chain(codes, chain, partials);
      const int group = weights_.group_of(slice, chain * kChainSteps);
      TILEQ_UNROLL
      for (int i = 0; i < kVectors * kTokens; ++i) {
        const int v = i / kTokens;
        const Ints partial = partials[v][i % kTokens];
        auto& total = totals[v][i % kTokens];
        if constexpr (kFloatTotals) {
          const Floats sum = S::to_floats(S::widen(partial));
          const Floats scale = weights(v).group_scale(group);
          total = chain == 0 ? sum * scale : S::fma(sum, scale, total);
        } else if constexpr (kLayout.has_integer_scales()) {
          total += S::widen(partial, weights(v).multiplier(group));
        } else {
          total += S::widen(partial);
        }
      }
    }
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        Floats scale = S::splat(x_[t].scales[slice]);
        if constexpr (kLayout.scale_kind == ScaleKind::kHalfPerGroup || kLayout.has_power_scales())
          scale *= weights(v).group_scale(slice);
        if constexpr (kLayout.has_real_levels()) scale *= real_scales[v];
        sums[v][t] = S::fma(__builtin_convertvector(totals[v][t], Floats), scale, sums[v][t]);
      }
    }
  }

  TILEQ_INLINE void subtract_minimums(Sums& sums) const {
    Sums totals = {};
    // Two groups' minimums may share a byte.
    constexpr int kSliceGroups = kSliceWeights / kLayout.group_weights;
    for (int slice = 0, place = 0; slice < weights_.slices();
         slice += weights_.group_slices(), place += kSliceGroups) {
      TILEQ_UNROLL
      for (int i = 0; i < kSliceGroups * kVectors; ++i) {
        const int v = i % kVectors;
        const int group = weights_.group_of(slice, i / kVectors * kSliceSteps / kSliceGroups);
        const Floats minimum = weights(v).group_minimum(group);
        TILEQ_UNROLL
        for (int t = 0; t < kTokens; ++t)
          totals[v][t] = S::fma(minimum, S::splat(x_[t].sums[place + i / kVectors]), totals[v][t]);
      }
    }
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) sums[v][t] -= totals[v][t] * weights(v).minimum_scale();
    }
  }

  const Unpacker<S, kLayout>& weights_;  // The first vector's.
  const ActivationSpan* x_;
  const Starts& shifted_;
};

template <class S, PanelLayout kLayout, int kTokens, int kVectors>
TILEQ_INLINE void multiply_rows(const Block& block, int64_t first, const ActivationSpan* x,
                                float* sums, Lookahead lookahead) {
  using Registers = DirectTile<S, kLayout, kTokens, kVectors>;
  constexpr int kRows = kVectors * S::kLanes;
  const typename Registers::Starts shifted(*x, block.levels->shift);
  for (int row = block.first_row; row < block.end_row; row += kRows) {
    // The mask tells the compiler where in its panel the row lies.
    const Unpacker<S, kLayout> weights(block, first, row & (kBlockRows - kRows));
    Registers(weights, x, shifted).multiply(lookahead, sums + row);
  }
}

template <class S, PanelLayout kLayout, int kTokens>
void multiply_direct(const Block& block, int64_t first, const ActivationSpan* x, int tokens,
                     float* sums, const Lookahead& lookahead) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) {
      return multiply_direct<S, kLayout, kTokens - 1>(block, first, x, tokens, sums, lookahead);
    }
  }
  constexpr int kVectors = kTokens > 1 ? 1 : one_token_vectors<S>(kLayout);
  if constexpr (kVectors * S::kLanes > kPanelRows) {
    if (block.end_row - block.first_row == kPanelRows)
      return multiply_rows<S, kLayout, kTokens, 1>(block, first, x, sums, lookahead);
  }
  multiply_rows<S, kLayout, kTokens, kVectors>(block, first, x, sums, lookahead);
}

}  // namespace tileq::cpu
