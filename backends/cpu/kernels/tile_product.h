// The kernel for many tokens. A tile stays in the first-level cache while all tokens sweep over it.
// It knows nothing of formats.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// kVectors x kTokens sums in registers, for the rows from the start of panel `first_panel` on.
template <class S, int kVectors, int kTokens>
class RegisterTile {
 public:
  // Adds the products of the steps that share activation scale `piece` to the float sums. Inlined
  // into the loop over pieces, GCC would keep a second copy of those on the stack.
  __attribute__((noinline)) static void multiply(const Tile& tile, int first_panel,
                                                 const ActivationSpan* x, int piece, int first_step,
                                                 int end_step, float* sums) {
    RegisterTile self(tile, first_panel, x);
    if constexpr (S::kSplitSums) {
      constexpr int kChainSteps = kSplitTileChain / kStepWeights;
      Ints totals[kTokens][kVectors] = {};
      for (int64_t chain = first_step / kChainSteps; chain < end_step / kChainSteps; ++chain) {
        self.prefetch(chain, kMaxSpanGroups);
        self.start_chain(chain);
        TILEQ_UNROLL
        for (int i = 0; i < kChainSteps; ++i) self.multiply_step(chain * kChainSteps + i);
        self.widen_chain(chain, totals);
      }
      self.add_scaled(totals, piece, sums);
    } else {
      self.start_chain(piece);
      for (int64_t step = first_step; step < end_step; ++step) {
        self.prefetch(step, kSpanSteps);
        self.multiply_step(step);
      }
      self.add_scaled(self.partials_, piece, sums);
    }
  }

 private:
  using Ints = typename S::Ints;

  TILEQ_INLINE RegisterTile(const Tile& tile, int first_panel, const ActivationSpan* x)
      : tile_(tile), first_panel_(first_panel), x_(x) {}

  TILEQ_INLINE int64_t panel(int v) const { return first_panel_ + v * S::kLanes / kPanelRows; }
  TILEQ_INLINE static int64_t lane(int v) { return v * S::kLanes % kPanelRows; }

  // A whole batch's activations outgrow the second-level cache, so the next tokens' are fetched, a
  // part at a time, while these are multiplied.
  TILEQ_INLINE void prefetch(int64_t part, int parts) const {
    const int64_t part_bytes = kTokens * sizeof(ActivationSpan) / parts;
    const auto* next = reinterpret_cast<const uint8_t*>(x_ + kTokens) + part * part_bytes;
    TILEQ_UNROLL
    for (int line = 0; line < part_bytes; line += 64) __builtin_prefetch(next + line);
  }

  TILEQ_INLINE void start_chain(int64_t chain) {
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) partials_[t][v] = S::splat(x_[t].starts[chain]);
    }
  }

  TILEQ_INLINE void multiply_step(int64_t step) {
    Ints values[kVectors];
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = S::load_ints(&tile_.values[panel(v)][step][lane(v) * kStepWeights]);
    }
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Ints four = S::splat(load_as<int32_t>(&x_[t].values[step * kStepWeights]));
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        partials_[t][v] = S::dot_step(partials_[t][v], values[v], four);
      }
    }
  }

  TILEQ_INLINE void widen_chain(int64_t chain, Ints (&totals)[kTokens][kVectors]) const {
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints multiplier = S::load_ints(&tile_.multipliers[panel(v)][chain][lane(v)]);
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) totals[t][v] += S::widen(partials_[t][v], multiplier);
    }
  }

  TILEQ_INLINE void add_scaled(const Ints (&totals)[kTokens][kVectors], int piece,
                               float* sums) const {
    typename S::Floats scales[kVectors];
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) scales[v] = S::load(&tile_.scales[piece][panel(v)][lane(v)]);
    TILEQ_UNROLL
    for (int64_t t = 0; t < kTokens; ++t) {
      const auto x_scale = S::splat(x_[t].scales[piece]);
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* place = sums + t * kBlockRows + panel(v) * kPanelRows + lane(v);
        S::store(place, S::fma(S::to_floats(totals[t][v]) * scales[v], x_scale, S::load(place)));
      }
    }
  }

  const Tile& tile_;
  int first_panel_;
  const ActivationSpan* x_;
  Ints partials_[kTokens][kVectors];
};

template <class S, int kVectors, int kTokens>
void multiply_tile(const Tile& tile, int count, const ActivationSpec& spec, const ActivationSpan* x,
                   int64_t tokens, float* sums) {
  const int steps = count / kStepWeights;
  const int piece_steps = spec.scale_weights / kStepWeights;
  for (; tokens >= kTokens;
       tokens -= kTokens, x += kTokens, sums += int64_t{kTokens} * kBlockRows) {
    for (int panel = 0; panel < kBlockPanels; panel += kVectors * S::kLanes / kPanelRows) {
      for (int first = 0, piece = 0; first < steps; first += piece_steps, ++piece) {
        RegisterTile<S, kVectors, kTokens>::multiply(tile, panel, x, piece, first,
                                                     std::min(steps, first + piece_steps), sums);
      }
    }
  }
  if constexpr (kTokens > 1) {
    multiply_tile<S, kVectors, kTokens - 1>(tile, count, spec, x, tokens, sums);
  }
}

}  // namespace tileq::cpu
