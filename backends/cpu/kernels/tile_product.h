// The kernel for many tokens. A tile stays in the first-level cache while all tokens sweep over it.
// It knows nothing of formats.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// kVectors x kTokens sums in registers, for the rows from `row` on.
template <class S, int kVectors, int kTokens>
class RegisterTile {
 public:
  using Ints = typename S::Ints;

  TILEQ_INLINE RegisterTile(const Tile& tile, int row, const ActivationSpan* x)
      : tile_(tile), row_(row), x_(x) {}

  TILEQ_INLINE void start_chain(int chain) {
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) partials_[t][v] = S::splat(x_[t].starts[chain]);
    }
  }

  TILEQ_INLINE void multiply_step(int64_t step) {
    Ints values[kVectors];
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v)
      values[v] = S::load_ints(&tile_.values[panel(v)][step][lane(v) * kStepWeights]);
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Ints four = S::splat(load_as<int32_t>(&x_[t].values[step * kStepWeights]));
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v)
        partials_[t][v] = S::dot_step(partials_[t][v], values[v], four);
    }
  }

  // Adds the products of the steps that share activation scale `piece` to the float sums.
  TILEQ_INLINE void multiply_piece(int piece, int first_step, int end_step, float* sums) {
    if constexpr (S::kSplitSums) {
      constexpr int kChainSteps = kSplitTileChain / kStepWeights;
      Ints totals[kTokens][kVectors] = {};
      for (int64_t chain = first_step / kChainSteps; chain < end_step / kChainSteps; ++chain) {
        start_chain(static_cast<int>(chain));
        TILEQ_UNROLL
        for (int i = 0; i < kChainSteps; ++i) multiply_step(chain * kChainSteps + i);
        TILEQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Ints multiplier = S::load_ints(&tile_.multipliers[panel(v)][chain][lane(v)]);
          TILEQ_UNROLL
          for (int t = 0; t < kTokens; ++t) totals[t][v] += S::widen(partials_[t][v], multiplier);
        }
      }
      add_scaled(totals, piece, sums);
    } else {
      start_chain(piece);
      for (int step = first_step; step < end_step; ++step) multiply_step(step);
      add_scaled(partials_, piece, sums);
    }
  }

 private:
  TILEQ_INLINE int64_t panel(int v) const { return row_ / kPanelRows + v * S::kLanes / kPanelRows; }
  TILEQ_INLINE static int64_t lane(int v) { return v * S::kLanes % kPanelRows; }

  TILEQ_INLINE void add_scaled(const Ints (&totals)[kTokens][kVectors], int piece,
                               float* sums) const {
    TILEQ_UNROLL
    for (int64_t t = 0; t < kTokens; ++t) {
      const auto x_scale = S::splat(x_[t].scales[piece]);
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* place = sums + t * kBlockRows + panel(v) * kPanelRows + lane(v);
        const auto product = S::to_floats(totals[t][v]) * S::load(&tile_.scales[panel(v)][lane(v)]);
        S::store(place, S::fma(product, x_scale, S::load(place)));
      }
    }
  }

  const Tile& tile_;
  int row_;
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
    for (int row = 0; row < kBlockRows; row += kVectors * S::kLanes) {
      for (int first = 0, piece = 0; first < steps; first += piece_steps, ++piece) {
        RegisterTile<S, kVectors, kTokens>(tile, row, x)
            .multiply_piece(piece, first, std::min(steps, first + piece_steps), sums);
      }
    }
  }
  if constexpr (kTokens > 1)
    multiply_tile<S, kVectors, kTokens - 1>(tile, count, spec, x, tokens, sums);
}

}  // namespace tileq::cpu
