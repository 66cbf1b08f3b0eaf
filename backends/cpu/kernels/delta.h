// The gated delta net. For a token with key k, query q, value v, decay a and strength b, a head's
// matrix S and its output are
//
//   u = b (v - a k S)      S = a S + k' u      o = q S
//
// where u is the token's correction. The columns of S never mix, so they go a band at a time,
// which stays in the first-level cache.
#pragma once

#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
struct Rows;

template <class S>
struct Delta {
  using Floats = typename S::Floats;
  static constexpr int kBand = DeltaHeads::kBandColumns;
  // Columns at a time. Three such rows fit in any instruction set's registers.
  static constexpr int kVectors = 4;
  static constexpr int kColumns = kVectors * S::kLanes;
  static constexpr int kLineFloats = 16;

  static void convolve(const float* const* rows, const float* weights, int64_t stride, int taps,
                       int64_t count, float* out) {
    for (int64_t i = 0; i < count; i += S::kLanes) {
      Floats sum{};
      for (int k = 0; k < taps; ++k) {
        sum = S::fma(Rows<S>::get(rows[k], i, count), Rows<S>::get(weights + k * stride, i, count),
                     sum);
      }
      Rows<S>::put(out, i, count, sum / (1.0F + Rows<S>::exp(-sum)));
    }
  }

  TILEQ_INLINE static void add_row(Floats (&sums)[kVectors], float factor, const float* row) {
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[v] = S::fma(S::splat(factor), S::load(row + v * S::kLanes), sums[v]);
  }

  // Token t, in the kColumns from `column`, which start at `matrix`.
  static void step(const DeltaChunk& chunk, const DeltaValues& head, int t, int column,
                   float* matrix) {
    const int size = chunk.key_size;
    const float* key = chunk.vectors + 2 * t * size;
    const float* query = key + size;
    const float decay = head.decays[t];
    Floats correction[kVectors] = {};
    for (int i = 0; i < size; ++i) add_row(correction, key[i], matrix + i * kBand);
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats value = Rows<S>::get(head.values[t], column + v * S::kLanes, chunk.value_size);
      correction[v] = (value - correction[v] * decay) * head.strengths[t];
    }
    Floats output[kVectors] = {};
    for (int i = 0; i < size; ++i, matrix += kBand) {
      const Floats own_key = S::splat(key[i]);
      const Floats own_query = S::splat(query[i]);
      // In generation the next band is far from the cache, and this pass has nothing to wait for.
      for (int j = 0; j < kColumns; j += kLineFloats)
        __builtin_prefetch(matrix + size * kBand + j, 0, 2);
      TILEQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* place = matrix + v * S::kLanes;
        const Floats updated = S::fma(own_key, correction[v], S::load(place) * decay);
        S::store(place, updated);
        output[v] = S::fma(own_query, updated, output[v]);
      }
    }
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v)
      Rows<S>::put(head.outputs[t], column + v * S::kLanes, chunk.value_size, output[v]);
  }

  static void step_through(DeltaChunk& chunk, const DeltaValues& head) {
    for (int column = 0; column < chunk.value_size; column += kColumns) {
      float* matrix = head.matrix + column / kBand * chunk.key_size * kBand + column % kBand;
      for (int t = 0; t < chunk.tokens; ++t) step(chunk, head, t, column, matrix);
    }
  }

  static void relate(DeltaChunk& chunk) {
    const int size = chunk.key_size;
    const int tokens = chunk.tokens;
    if (tokens < kChunkTokens)
      std::memset(chunk.transposed_keys, 0, size * sizeof chunk.transposed_keys[0]);
    for (int t = 0; t < tokens; ++t) {
      const float* key = chunk.vectors + 2 * t * size;
      for (int i = 0; i < size; ++i) chunk.transposed_keys[i][t] = key[i];
    }
    std::memset(chunk.overlaps, 0, sizeof chunk.overlaps);
    multiply_floats<S, float>({.w = {chunk.transposed_keys[0], kChunkTokens},
                               .x = chunk.vectors,
                               .x_stride = size,
                               .out = chunk.overlaps[0],
                               .out_stride = kChunkTokens,
                               .tokens = 2 * tokens,
                               .width = kChunkTokens,
                               .depth = size});
  }

  // Products of decays. They are built by multiplying, since their quotients could be 0 / 0.
  struct Fading {
    float since_start[kChunkTokens];  // Up to and including each token's own.
    float until_end[kChunkTokens];    // After each token's own.
  };

  // What is this faint would only lead to slow subnormal numbers.
  template <class T>
  TILEQ_INLINE static T unless_faint(T factor) {
    return factor < 1e-18F ? T{} : factor;
  }

  static Fading fade_overlaps(DeltaChunk& chunk, const DeltaValues& head) {
    Fading fading{};
    float all = 1;
    for (int t = 0; t < chunk.tokens; ++t) {
      const float decay = unless_faint(head.decays[t]);
      fading.since_start[t] = all = unless_faint(all * decay);
      for (int s = 0; s < t; s += S::kLanes) {
        const Floats faded = unless_faint(S::load(fading.until_end + s) * decay);
        S::store(fading.until_end + s, faded);
        for (const int row : {2 * t, 2 * t + 1})
          S::store(chunk.faded_overlaps[row] + s, S::load(chunk.overlaps[row] + s) * faded);
      }
      fading.until_end[t] = 1;
    }
    return fading;
  }

  // What the band held, before the chunk, for each key and each query.
  static void recall(DeltaChunk& chunk, const DeltaValues& head, int first, const float* band) {
    constexpr int kTileTokens = 3;  // Their six vectors fill a register tile.
    std::memset(chunk.recalled, 0, sizeof chunk.recalled);
    for (int t = 0; t < chunk.tokens; t += kTileTokens) {
      const int end = std::min(chunk.tokens, t + kTileTokens);
      // Tokens' rows lie further apart than the hardware looks ahead.
      for (int own = t; own < end; ++own) {
        for (int j = first; j < first + kBand; j += kLineFloats) {
          __builtin_prefetch(head.values[own] + j, 0, 2);
          __builtin_prefetch(head.outputs[own] + j, 0, 2);
        }
      }
      multiply_floats<S, float>({.w = {band, kBand},
                                 .x = chunk.vectors + 2 * t * chunk.key_size,
                                 .x_stride = chunk.key_size,
                                 .out = chunk.recalled[2 * t],
                                 .out_stride = kBand,
                                 .tokens = 2 * (end - t),
                                 .width = kBand,
                                 .depth = chunk.key_size});
    }
  }

  // Token t's correction and output, from what was recalled and the corrections before it.
  TILEQ_INLINE static void substitute(DeltaChunk& chunk, const DeltaValues& head, int t, int column,
                                      float since_start) {
    const int own = column % kBand;
    Floats by_key[kVectors] = {};
    Floats by_query[kVectors] = {};
    add_row(by_key, since_start, chunk.recalled[2 * t] + own);
    add_row(by_query, since_start, chunk.recalled[2 * t + 1] + own);
    for (int s = 0; s < t; ++s) {
      add_row(by_key, chunk.faded_overlaps[2 * t][s], chunk.corrections[s] + own);
      add_row(by_query, chunk.faded_overlaps[2 * t + 1][s], chunk.corrections[s] + own);
    }
    const Floats overlap = S::splat(chunk.overlaps[2 * t + 1][t]);
    TILEQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = column + v * S::kLanes;
      const Floats correction =
          (Rows<S>::get(head.values[t], at, chunk.value_size) - by_key[v]) * head.strengths[t];
      S::store(chunk.corrections[t] + own + v * S::kLanes, correction);
      Rows<S>::put(head.outputs[t], at, chunk.value_size, S::fma(overlap, correction, by_query[v]));
    }
  }

  TILEQ_INLINE static void scale(float* x, int count, float factor) {
    for (int i = 0; i < count; i += S::kLanes) S::store(x + i, S::load(x + i) * factor);
  }

  static void remember(DeltaChunk& chunk, const Fading& fading, float* band) {
    for (int t = 0; t < chunk.tokens; ++t) scale(chunk.corrections[t], kBand, fading.until_end[t]);
    scale(band, chunk.key_size * kBand, fading.since_start[chunk.tokens - 1]);
    multiply_floats<S, float>({.w = {chunk.corrections[0], kBand},
                               .x = chunk.transposed_keys[0],
                               .x_stride = kChunkTokens,
                               .out = band,
                               .out_stride = kBand,
                               .tokens = chunk.key_size,
                               .width = kBand,
                               .depth = chunk.tokens});
  }

  // Within a chunk, S is its first value, faded, plus each earlier k' u, faded. So k S and q S need
  // only one product with that first value, and the overlaps of the vectors with the earlier keys.
  static void solve(DeltaChunk& chunk, const DeltaValues& head) {
    const Fading fading = fade_overlaps(chunk, head);
    for (int first = 0; first < chunk.value_size; first += kBand) {
      float* band = head.matrix + first * chunk.key_size;
      recall(chunk, head, first, band);
      for (int column = first; column < first + kBand; column += kColumns) {
        for (int t = 0; t < chunk.tokens; ++t)
          substitute(chunk, head, t, column, fading.since_start[t]);
      }
      remember(chunk, fading, band);
    }
  }

  static constexpr DeltaKernels kKernels = {convolve, step_through, relate, solve};
};

}  // namespace tileq::cpu
