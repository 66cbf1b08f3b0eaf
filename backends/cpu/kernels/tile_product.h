// The kernel for many tokens. A tile stays in the first-level cache while all tokens sweep over it.
// It knows nothing of formats.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// The loops over a tile take this many steps at a time.
inline constexpr int kTurnSteps = 4;

// kVectors x kTokens sums in registers, for the rows from `row` on. With kMultipliers, a piece is
// several chains, and otherwise one.
template <class S, int kVectors, int kTokens, bool kMultipliers>
class RegisterTile {
 public:
  __attribute__((noinline)) static void multiply(const TileProduct& product, int64_t token, int row,
                                                 Lookahead& lookahead) {
    RegisterTile self(product, token, row, lookahead);
    self.hold_sums();
    const int piece_weights =
        kMultipliers ? product.spec.scale_weights : product.spec.chain_weights;
    const int shared_scales = product.spec.scale_weights > piece_weights ? 1 : 0;
    for (int64_t left = product.count, piece = 0, chain = 0; left > 0;
         left -= piece_weights, ++piece) {
      const int8_t* end = self.activations_ + std::min<int64_t>(left, piece_weights);
      if constexpr (kMultipliers) {
        static_assert(kSplitTileChain == kTurnSteps * kStepWeights);
        Ints totals[kTokens][kVectors] = {};
        do {
          self.start_chain(chain);
          self.multiply_turn();
          self.widen_chain(chain++, totals);
        } while (self.activations_ != end);
        self.add_scaled(totals, piece, piece);
      } else {
        self.start_chain(piece);
        do self.multiply_turn();
        while (self.activations_ != end);
        self.add_scaled(self.partials_, piece, piece >> shared_scales);
      }
    }
    self.put_back_sums();
    lookahead.next = self.lookahead_.next;
  }

 private:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  // Whether the float sums fit in registers too, beside the integer ones and a step's operands.
  static constexpr bool kHoldsSums =
      !kMultipliers && (2 * kTokens + 1) * kVectors + 4 <= S::kRegisters;

  TILEQ_INLINE RegisterTile(const TileProduct& product, int64_t token, int row, Lookahead lookahead)
      : tile_(product.tile),
        row_(row),
        x_(product.x + token),
        sums_(product.sums + token * kBlockRows + row),
        weights_(&tile_.values[0][row_ * kStepWeights]),
        activations_(reinterpret_cast<const int8_t*>(x_)),
        next_tokens_(reinterpret_cast<const int8_t*>(x_ + kTokens)),
        lookahead_(lookahead) {}

  TILEQ_INLINE static int64_t place(int64_t t, int64_t v) { return t * kBlockRows + v * S::kLanes; }

  TILEQ_INLINE void hold_sums() {
    TILEQ_UNROLL
    for (int i = 0; i < (kHoldsSums ? kTokens * kVectors : 0); ++i)
      held_[i / kVectors][i % kVectors] = S::load(sums_ + place(i / kVectors, i % kVectors));
  }

  TILEQ_INLINE void put_back_sums() const {
    TILEQ_UNROLL
    for (int i = 0; i < (kHoldsSums ? kTokens * kVectors : 0); ++i)
      S::store(sums_ + place(i / kVectors, i % kVectors), held_[i / kVectors][i % kVectors]);
  }

  TILEQ_INLINE void prefetch() {
    // A batch's activations outgrow the first-level cache, so the next tokens' are fetched, a part
    // at a time, while these are multiplied.
    constexpr int64_t kTurnBytes = kTokens * sizeof(ActivationSpan) * kTurnSteps / kSpanSteps;
    TILEQ_UNROLL
    for (int line = 0; line < kTurnBytes; line += 64) __builtin_prefetch(next_tokens_ + line);
    next_tokens_ += kTurnBytes;

    if (lookahead_.next < lookahead_.end) lookahead_.fetch_line();
  }

  TILEQ_INLINE void start_chain(int64_t chain) {
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) partials_[t][v] = S::splat(x_[t].starts[chain]);
    }
  }

  TILEQ_INLINE void multiply_turn() {
    prefetch();
    TILEQ_UNROLL
    for (int i = 0; i < kTurnSteps; ++i) {
      Ints values[kVectors];
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = S::load_ints(weights_ + v * sizeof(Ints));
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Ints four = S::splat(load_as<int32_t>(activations_ + t * sizeof(ActivationSpan)));
        TILEQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          partials_[t][v] = S::dot_step(partials_[t][v], values[v], four);
        }
      }
      weights_ += sizeof(tile_.values[0]);
      activations_ += kStepWeights;
    }
  }

  TILEQ_INLINE void widen_chain(int64_t chain, Ints (&totals)[kTokens][kVectors]) const {
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Ints multiplier = S::load_ints(&tile_.multipliers[chain][row_ + v * S::kLanes]);
      TILEQ_UNROLL
      for (int t = 0; t < kTokens; ++t) totals[t][v] += S::widen(partials_[t][v], multiplier);
    }
  }

  TILEQ_INLINE void add_scaled(const Ints (&totals)[kTokens][kVectors], int64_t piece,
                               int64_t x_piece) {
    // Otherwise GCC carries the float sums from piece to piece, in a second copy on the stack.
    float* sums = sums_;
    if constexpr (!kHoldsSums) asm volatile("" : "+r"(sums));
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats scale = S::load(&tile_.scales[piece][row_ + v * S::kLanes]);
      const Floats bias = S::load(&tile_.biases[piece][row_ + v * S::kLanes]);
      TILEQ_UNROLL
      for (int64_t t = 0; t < kTokens; ++t) {
        Floats total;
        if constexpr (S::kSplitSums) {
          total = S::to_floats(kMultipliers ? totals[t][v] : S::widen(totals[t][v])) * scale;
        } else {
          total = S::fma(S::from_bits(totals[t][v]), scale, bias);
        }
        const Floats x_scale = S::splat(x_[t].scales[x_piece]);
        if constexpr (kHoldsSums) {
          held_[t][v] = S::fma(total, x_scale, held_[t][v]);
        } else {
          S::store(sums + place(t, v), S::fma(total, x_scale, S::load(sums + place(t, v))));
        }
      }
    }
  }

  const Tile& tile_;
  int64_t row_;
  const ActivationSpan* x_;
  float* sums_;
  const uint8_t* weights_;
  const int8_t* activations_;  // The first token's values, which lead its span.
  const int8_t* next_tokens_;
  Lookahead lookahead_;
  Ints partials_[kTokens][kVectors];
  Floats held_[kTokens][kVectors];
};

template <class S, int kVectors, int kTokens, bool kMultipliers>
void sweep_tile(const TileProduct& product, int64_t token, Lookahead& lookahead) {
  // The last tokens are split evenly, since few sums leave the multipliers waiting.
  for (int64_t left = product.tokens - token; left == kTokens || (left + 1) / 2 >= kTokens;
       left -= kTokens, token += kTokens) {
    for (int row = 0; row < kBlockRows; row += kVectors * S::kLanes) {
      RegisterTile<S, kVectors, kTokens, kMultipliers>::multiply(product, token, row, lookahead);
    }
  }
  if constexpr (kTokens > 1) {
    sweep_tile<S, kVectors, kTokens - 1, kMultipliers>(product, token, lookahead);
  }
}

template <class S>
void multiply_tile(const TileProduct& product) {
  Lookahead lookahead = product.lookahead;
  if constexpr (S::kSplitSums) {
    if (product.spec.scale_weights > product.spec.chain_weights) {
      return sweep_tile<S, 2, 3, true>(product, 0, lookahead);
    }
  }
  // Storing a wide vector for each short chain takes longer than loading the activations twice: on
  // Zen 5, chains of 32 reach 79% of the ceiling this way, and 65% the other.
  if constexpr (S::kLanes == kPanelRows) {
    if (product.spec.chain_weights < kSpanWeights)
      return sweep_tile<S, 2, 6, false>(product, 0, lookahead);
  }
  // Six tokens' sums fill three quarters of the registers.
  sweep_tile<S, S::kRegisters / 8, 6, false>(product, 0, lookahead);
}

}  // namespace tileq::cpu
