// The float matmul: for weights that are floats, for exact precision, and for both products of
// attention.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// Under an fp16's sign and one zero, an E4M3's other bits are a 256th of its value, even if it is
// subnormal. No matrix holds a NaN. Only from a list of lanes does GCC make one widening load.
template <class S, size_t... kLane>
TILEQ_INLINE void to_halves(const E4m3* from, Half* to, std::index_sequence<kLane...> /*lanes*/) {
  using Words [[gnu::vector_size(2 * sizeof...(kLane))]] = int16_t;
  const Words words = {static_cast<int8_t>(from[kLane].bits)...};
  const Words bits = words * 128 & ~0x4000;
  std::memcpy(to, &bits, sizeof(bits));
}

template <class S, class Element>
TILEQ_INLINE typename S::Floats load_floats(const Element* from) {
  if constexpr (!std::is_same_v<Element, int8_t>) {
    return S::load(from);
  } else if constexpr (S::kLanes == 1) {
    return *from;
  } else {
    return S::to_floats(S::load_signed_bytes(from));
  }
}

// The first rows of the first column, which are whole panels.
template <class S, class Element, int kVectors>
TILEQ_INLINE void load_column(const FloatColumns<Element>& w, typename S::Floats (&out)[kVectors]) {
  Half halves[kPanelRows];
  TILEQ_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int row = v * S::kLanes;
    if constexpr (std::is_same_v<Element, E4m3>) {
      if (row % kPanelRows == 0)
        to_halves<S>(w.at(0, row), halves, std::make_index_sequence<kPanelRows>());
      out[v] = S::load(halves + row % kPanelRows) * 256.0F;
    } else {
      out[v] = load_floats<S>(w.at(0, row));
    }
  }
}

// A register tile of kTokens x kVectors.
template <class S, class Element, int kVectors, int kTokens, bool kFetches>
void multiply_float_tile(const FloatProduct<Element>& product, int64_t token, int64_t row) {
  using Floats = typename S::Floats;
  // The mask tells the compiler that the row starts a panel.
  FloatColumns<Element> w = product.w.from(0, row & -kPanelRows);
  const float* x = product.x + token * product.x_stride;
  const int64_t x_stride = product.x_stride;
  const int64_t depth = product.depth;
  Floats sums[kTokens][kVectors] = {};
  const auto step = [&](int64_t k) __attribute__((always_inline)) {
    Floats weights[kVectors];
    load_column<S>(w, weights);
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Floats activation = S::splat(x[t * x_stride + k]);
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[t][v] = S::fma(weights[v], activation, sums[t][v]);
    }
    w.first += w.stride;
    // Or GCC keeps a pointer for each panel of each step of a turn, and spills them.
    asm("" : "+r"(w.first));
  };
  // The tiles of a product read it out of order. They fetch in order, each its own share.
  constexpr int kStepBytes = kVectors * S::kLanes * sizeof(Element);
  constexpr int kTurnSteps = std::max(FloatProduct<Element>::kFetchBytes / kStepBytes, 1);
  const Lookahead lookahead = product.lookahead;
  const uint8_t* next = kFetches ? product.fetched_after(row * depth) : nullptr;
  int64_t k = 0;
  for (; kFetches && k + kTurnSteps <= depth; k += kTurnSteps) {
    TILEQ_UNROLL
    for (int i = 0; i < kTurnSteps; ++i) {
      for (int line = ceil_div(i * kStepBytes, 64); line * 64 < (i + 1) * kStepBytes; ++line) {
        __builtin_prefetch(next + line % kBlockRowPanels * lookahead.stride);
        if ((line + 1) % kBlockRowPanels == 0) next += lookahead.step;
      }
      step(k + i);
      // Or GCC loads the whole turn first, and spills it.
      asm volatile("" ::: "memory");
    }
  }
#pragma GCC unroll 2
  for (; k < depth; ++k) step(k);
  float* out = product.out + token * product.out_stride + row;
  const int64_t out_stride = product.out_stride;
  const Half* scales = std::is_same_v<Element, int8_t> ? product.scales : nullptr;
  TILEQ_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const Floats factor =
        scales == nullptr ? S::splat(1.0F) : S::load(scales + row + v * S::kLanes);
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      float* place = out + t * out_stride + v * S::kLanes;
      S::store(place, S::load(place) + sums[t][v] * factor);
    }
  }
}

template <class S, class Element, int kVectors, int kTokens>
void multiply_all_rows(const FloatProduct<Element>& product, int64_t token, int64_t row) {
  constexpr int kWidth = kVectors * S::kLanes;
  const auto tile = token == 0 && product.lookahead.next != nullptr
                        ? multiply_float_tile<S, Element, kVectors, kTokens, true>
                        : multiply_float_tile<S, Element, kVectors, kTokens, false>;
  for (; row + kWidth <= product.width; row += kWidth) tile(product, token, row);
  if constexpr (kWidth > kPanelRows)
    multiply_all_rows<S, Element, kVectors / 2, kTokens>(product, token, row);
}

// A few tokens stay in the first-level cache while they meet all the rows. Six tokens' sums
// fill three quarters of the registers.
template <class S, class Element, int kTokens>
void multiply_all_tokens(const FloatProduct<Element>& product, int64_t token) {
  constexpr int kVectors = S::kLanes == 1 ? 16 : kTokens == 1 ? 8 : S::kRegisters / 8;
  for (; token + kTokens <= product.tokens; token += kTokens)
    multiply_all_rows<S, Element, kVectors, kTokens>(product, token, 0);
  if constexpr (kTokens > 1) multiply_all_tokens<S, Element, kTokens - 1>(product, token);
}

template <class S, class Element>
void multiply_floats(const FloatProduct<Element>& product) {
  // The widest vectors would wait for weights from the second-level cache.
  constexpr int64_t kMostDepth = S::kLanes == 16 ? 128 : 512;
  FloatProduct<Element> part = product;
  for (int64_t first = 0; first < product.depth; first += kMostDepth) {
    part.w = product.w.from(first);
    if (part.lookahead.next != nullptr)
      part.lookahead.next = product.fetched_after(first * product.width);
    part.x = product.x + first;
    part.depth = std::min(kMostDepth, product.depth - first);
    multiply_all_tokens<S, Element, S::kLanes == 1 ? 2 : 6>(part, 0);
  }
}

template <class S, class Element>
void widen_floats(const FloatColumns<Element>& from, int64_t count, float* to) {
  FloatColumns<Element> w = from;
  for (int64_t j = 0; j < count; ++j, w.first += w.stride) {
    TILEQ_UNROLL
    for (int row = 0; row < kBlockRows; row += kPanelRows) {
      typename S::Floats values[kPanelRows / S::kLanes];
      load_column<S>(w.from(0, row), values);
      TILEQ_UNROLL
      for (const auto& value : values) {
        S::store(to, value);
        to += S::kLanes;
      }
    }
  }
}

}  // namespace tileq::cpu
