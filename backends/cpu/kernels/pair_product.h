// The kernel for many tokens, on ARM's matrix instruction. That multiplies two tokens by two rows
// over eight columns, which is twice the work of a dot product. Its sums are
//
//   first token:  row 0, row 1     second token:  row 0, row 1
#pragma once

#include "backends/cpu/kernels/ceilings.h"
#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
class PairProduct {
 public:
  static void multiply(const TileProduct& product) {
    PairProduct self(product);
    int64_t token = 0;
    for (; token + kMostTokens <= product.tokens; token += kMostTokens)
      self.sweep<kMostPairs>(token);
    for (; token < product.tokens; token += 2) self.sweep<1>(token);
  }

  // The ceiling. It returns its multiply-adds.
  static int64_t spin(int64_t rounds) { return 2 * spin_multipliers<Spinner>(rounds); }

 private:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  struct Spinner : S {
    static Ints dot_step(Ints sums, Ints a, Ints b) { return S::multiply_pairs(sums, a, b); }
  };

  static constexpr int kOctetSteps = 2;
  static constexpr int kRowPairs = kPanelRows / 2;
  static constexpr int kMostPairs = 3;  // Their sums fill three quarters of the registers.
  static constexpr int kMostTokens = 2 * kMostPairs;

  // A tile has four columns of each row together, and the instruction wants eight.
  explicit PairProduct(const TileProduct& product) : p_(product), lookahead_(product.lookahead) {
    for (int64_t octet = 0; octet < p_.count / kOctetWeights; ++octet) {
      for (int64_t row = 0; row < kBlockRows; row += S::kLanes) {
        const Ints first = S::load_ints(&p_.tile.values[kOctetSteps * octet][row * kStepWeights]);
        const Ints second =
            S::load_ints(&p_.tile.values[kOctetSteps * octet + 1][row * kStepWeights]);
        Ints* pairs = &weights_[row / kPanelRows][octet][row % kPanelRows / 2];
        pairs[0] = S::interleave_words(first, second, 0);
        pairs[1] = S::interleave_words(first, second, 1);
      }
    }
  }

  template <int kPairs>
  void sweep(int64_t token) {
    // An odd token is its own partner.
    const ActivationSpan* x[2 * kPairs];
    for (int t = 0; t < 2 * kPairs; ++t) x[t] = p_.x + std::min(token + t, p_.tokens - 1);
    const int size = p_.spec.chain_weights;
    for (int row = 0; row < kBlockRows; row += kPanelRows) {
      for (int first = 0, piece = 0; first < p_.count; first += size, ++piece) {
        if (lookahead_.next < lookahead_.end) lookahead_.fetch_line();
        Ints sums[kPairs][kRowPairs];
        multiply_piece<kPairs>(x, row, piece, sums);
        TILEQ_UNROLL
        for (int t = 0; t < 2 * kPairs; ++t) {
          if (token + t < p_.tokens) add_scaled(sums[t / 2], t % 2, token + t, row, piece);
        }
      }
    }
  }

  template <int kPairs>
  TILEQ_INLINE void multiply_piece(const ActivationSpan* const* x, int row, int piece,
                                   Ints (&sums)[kPairs][kRowPairs]) const {
    TILEQ_UNROLL
    for (int64_t t = 0; t < kPairs; ++t) {
      const Ints start = S::join_halves(S::splat(x[2 * t]->starts[piece]),
                                        S::splat(x[2 * t + 1]->starts[piece]), 0);
      TILEQ_UNROLL
      for (Ints& sum : sums[t]) sum = start;
    }
    const int size = p_.spec.chain_weights;
    for (int column = piece * size; column < std::min(p_.count, (piece + 1) * size);
         column += kOctetWeights) {
      Ints tokens[kPairs];
      TILEQ_UNROLL
      for (int64_t t = 0; t < kPairs; ++t)
        tokens[t] = S::load_octets(&x[2 * t]->values[column], &x[2 * t + 1]->values[column]);
      TILEQ_UNROLL
      for (int r = 0; r < kRowPairs; ++r) {
        const Ints rows = weights_[row / kPanelRows][column / kOctetWeights][r];
        TILEQ_UNROLL
        for (int t = 0; t < kPairs; ++t)
          sums[t][r] = S::multiply_pairs(sums[t][r], tokens[t], rows);
      }
    }
  }

  // Of the first or second token of a pair. See kSumBias.
  TILEQ_INLINE void add_scaled(const Ints (&sums)[kRowPairs], int which, int64_t token, int row,
                               int piece) const {
    const int shared_scales = p_.spec.scale_weights > p_.spec.chain_weights ? 1 : 0;
    const Floats own_scale = S::splat(p_.x[token].scales[piece >> shared_scales]);
    TILEQ_UNROLL
    for (int r = 0; r < kRowPairs; r += 2, row += S::kLanes) {
      const Floats total =
          S::fma(S::from_bits(S::join_halves(sums[r], sums[r + 1], which)),
                 S::load(&p_.tile.scales[piece][row]), S::load(&p_.tile.biases[piece][row]));
      float* place = p_.sums + token * kBlockRows + row;
      S::store(place, S::fma(total, own_scale, S::load(place)));
    }
  }

  const TileProduct p_;
  Lookahead lookahead_;
  Ints weights_[kBlockRowPanels][kSpanOctets][kRowPairs];
};

}  // namespace tileq::cpu
