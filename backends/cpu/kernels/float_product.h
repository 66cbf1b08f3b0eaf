// The float matmul: for weights that are floats, for exact precision, and for both products of
// attention.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

// Under an fp16's sign and one zero, an E4M3's other bits are a 256th of its value, even if it is
// subnormal. No matrix holds a NaN. Only from a list of lanes does GCC make one widening load.
template <class S, size_t... kLane>
TILEQ_INLINE typename S::Floats load_e4m3(const E4m3* from,
                                          std::index_sequence<kLane...> /*lanes*/) {
  using Words [[gnu::vector_size(2 * sizeof...(kLane))]] = int16_t;
  const Words words = {static_cast<int8_t>(from[kLane].bits)...};
  const Words bits = words * 128 & ~0x4000;
  Half halves[S::kLanes];
  std::memcpy(halves, &bits, sizeof(halves));
  return S::load(halves) * 256.0F;
}

template <class S, class Element>
TILEQ_INLINE typename S::Floats load_weights(const Element* from) {
  if constexpr (std::is_same_v<Element, E4m3> && S::kLanes > 1) {
    return load_e4m3<S>(from, std::make_index_sequence<S::kLanes>());
  } else {
    return S::load(from);
  }
}

// A register tile of kTokens x kVectors.
template <class S, class Element, int kVectors, int kTokens, bool kFetches>
void multiply_float_tile(const FloatProduct<Element>& product, int64_t token, int64_t column) {
  using Floats = typename S::Floats;
  const Element* w = product.w + column;
  const float* x = product.x + token * product.x_stride;
  const int64_t x_stride = product.x_stride;
  const int64_t w_stride = product.w_stride;
  const int64_t depth = product.depth;
  Floats sums[kTokens][kVectors] = {};
  const auto step = [&](int64_t k) __attribute__((always_inline)) {
    Floats weights[kVectors];
    TILEQ_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) weights[v] = load_weights<S>(w + v * S::kLanes);
    TILEQ_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Floats activation = S::splat(x[t * x_stride + k]);
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[t][v] = S::fma(weights[v], activation, sums[t][v]);
    }
    w += w_stride;
  };
  // The tiles of a product read it out of order. They fetch in order, each its own share: in four
  // streams, but for a lone token, which waits for memory less in one.
  constexpr int kStepBytes = kVectors * S::kLanes * sizeof(Element);
  constexpr int kTurnSteps = std::clamp(256 / kStepBytes, 1, 8);
  constexpr int kTurnBytes = kTurnSteps * kStepBytes;
  constexpr int kStreams = kTokens == 1 ? 1 : 4;
  const int64_t column_bytes = depth * int64_t{sizeof(Element)};
  const int64_t stream_bytes = product.width * column_bytes / kStreams;
  const auto* next = reinterpret_cast<const uint8_t*>(product.w + product.ahead) +
                     column * column_bytes / kStreams;
  int64_t k = 0;
  for (; kFetches && k + kTurnSteps <= depth; k += kTurnSteps, next += kTurnBytes / kStreams) {
    TILEQ_UNROLL
    for (int i = 0; i < kTurnSteps; ++i) {
      for (int line = ceil_div(i * kStepBytes, 64); line * 64 < (i + 1) * kStepBytes; ++line)
        __builtin_prefetch(next + line % kStreams * stream_bytes + int64_t{line / kStreams} * 64);
      step(k + i);
      // Or GCC loads the whole turn first, and spills it.
      asm volatile("" ::: "memory");
    }
  }
#pragma GCC unroll 2
  for (; k < depth; ++k) step(k);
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
void multiply_all_columns(const FloatProduct<Element>& product, int64_t token, int64_t column) {
  constexpr int kWidth = kVectors * S::kLanes;
  const auto tile = token == 0 && product.ahead != 0
                        ? multiply_float_tile<S, Element, kVectors, kTokens, true>
                        : multiply_float_tile<S, Element, kVectors, kTokens, false>;
  for (; column + kWidth <= product.width; column += kWidth) tile(product, token, column);
  if constexpr (kWidth > 16)
    multiply_all_columns<S, Element, kVectors / 2, kTokens>(product, token, column);
}

// A few tokens stay in the first-level cache while they meet all the columns. Six tokens' sums
// fill three quarters of the registers.
template <class S, class Element, int kTokens>
void multiply_all_tokens(const FloatProduct<Element>& product, int64_t token) {
  constexpr int kVectors = S::kLanes == 1 ? 16 : kTokens == 1 ? 8 : S::kRegisters / 8;
  for (; token + kTokens <= product.tokens; token += kTokens)
    multiply_all_columns<S, Element, kVectors, kTokens>(product, token, 0);
  if constexpr (kTokens > 1) multiply_all_tokens<S, Element, kTokens - 1>(product, token);
}

template <class S, class Element>
void multiply_floats(const FloatProduct<Element>& product) {
  // The widest vectors would wait for weights from the second-level cache.
  constexpr int64_t kMostDepth = S::kLanes == 16 ? 128 : 512;
  FloatProduct<Element> part = product;
  for (int64_t first = 0; first < product.depth; first += kMostDepth) {
    part.w = product.w + first * product.w_stride;
    part.x = product.x + first;
    part.depth = std::min(kMostDepth, product.depth - first);
    multiply_all_tokens<S, Element, S::kLanes == 1 ? 2 : 6>(part, 0);
  }
}

template <class S, class Element>
void widen_floats(const Element* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += S::kLanes) S::store(to + i, load_weights<S>(from + i));
}

}  // namespace tileq::cpu
