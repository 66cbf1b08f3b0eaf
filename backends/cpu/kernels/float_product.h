// The float matmul: for 16-bit weights, for exact precision, and for both products of attention.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// A register tile of kTokens x kVectors.
template <class S, class Element, int kVectors, int kTokens>
void multiply_float_tile(const FloatProduct<Element>& product, int64_t token, int64_t column) {
  using Floats = typename S::Floats;
  const Element* w = product.w + column;
  const float* x = product.x + token * product.x_stride;
  const int64_t ahead = token == 0 ? product.ahead : 0;
  Floats sums[kTokens][kVectors] = {};
  for (int64_t k = 0; k < product.depth; ++k, w += product.w_stride) {
    constexpr int kLine = 64 / sizeof(Element);
    for (int i = 0; ahead != 0 && i < kVectors * S::kLanes; i += kLine)
      __builtin_prefetch(w + ahead + i);
    Floats weights[kVectors];
    TILEQ_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) weights[v] = S::load(w + v * S::kLanes);
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Floats activation = S::splat(x[t * product.x_stride + k]);
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[t][v] = S::fma(weights[v], activation, sums[t][v]);
    }
  }
  float* out = product.out + token * product.out_stride + column;
  const int64_t out_stride = product.out_stride;
  TILEQ_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    TILEQ_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      float* place = out + t * out_stride + v * S::kLanes;
      S::store(place, S::load(place) + sums[t][v]);
    }
  }
}

template <class S, class Element, int kVectors, int kTokens>
void multiply_all_tokens(const FloatProduct<Element>& product, int64_t token, int64_t column) {
  for (; token + kTokens <= product.tokens; token += kTokens) {
    multiply_float_tile<S, Element, kVectors, kTokens>(product, token, column);
  }
  if constexpr (kTokens > 1) {
    multiply_all_tokens<S, Element, kVectors, kTokens - 1>(product, token, column);
  }
}

template <class S, class Element, int kVectors, int kTokens>
void multiply_all_columns(const FloatProduct<Element>& product, int64_t column) {
  constexpr int kWidth = kVectors * S::kLanes;
  for (; column + kWidth <= product.width; column += kWidth) {
    multiply_all_tokens<S, Element, kVectors, kTokens>(product, 0, column);
  }
  if constexpr (kWidth > 16) {
    multiply_all_columns<S, Element, kVectors / 2, kTokens>(product, column);
  }
}

template <class S, class Element>
void multiply_floats(const FloatProduct<Element>& product) {
  if constexpr (S::kLanes == 1) {
    multiply_all_columns<S, Element, 16, 2>(product, 0);
  } else if (product.tokens == 1) {
    multiply_all_columns<S, Element, 8, 1>(product, 0);
  } else {
    // Six tokens' sums fill three quarters of the registers.
    multiply_all_columns<S, Element, S::kRegisters / 8, 6>(product, 0);
  }
}

}  // namespace tileq::cpu
