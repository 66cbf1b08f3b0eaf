// What the kernels of a gated delta net are given. See op::Convolution and op::DeltaRule.
#pragma once

#include <cstdint>

#include "ggml/delta_heads.h"

namespace tileq::cpu {

inline constexpr int kChunkTokens = 32;

// Consecutive tokens of one sequence, as one key head sees them.
struct alignas(64) DeltaChunk {
  // Rows of key_size: each token's key, and then its query, both normalized.
  float vectors[2 * kChunkTokens * kMaxDeltaHeadSize];
  // DeltaKernels::relate fills in these two.
  float transposed_keys[kMaxDeltaHeadSize][kChunkTokens];
  float overlaps[2 * kChunkTokens][kChunkTokens];  // Of each vector with each key.

  // Working memory, with a row for each vector or for each token.
  float faded_overlaps[2 * kChunkTokens][kChunkTokens];
  float recalled[2 * kChunkTokens][DeltaHeads::kBandColumns];
  float corrections[kChunkTokens][DeltaHeads::kBandColumns];

  int tokens;
  int key_size;
  int value_size;
};

// The same tokens, as one of that key head's value heads sees them.
struct DeltaValues {
  float* matrix;  // The head's state, which is brought up to date.
  const float* values[kChunkTokens];
  float* outputs[kChunkTokens];
  float decays[kChunkTokens];
  float strengths[kChunkTokens];
};

struct DeltaKernels {
  // out[i] = silu(sum over k < taps of rows[k][i] * weights[k * stride + i]), for i < count.
  void (*convolve)(const float* const* rows, const float* weights, int64_t stride, int taps,
                   int64_t count, float* out);
  // Applies the rule token by token. A token's result does not depend on where its chunk began.
  void (*step_through)(DeltaChunk& chunk, const DeltaValues& head);
  // Applies it to all the tokens at once, by matrix products. `relate` comes first, and serves all
  // the value heads.
  void (*relate)(DeltaChunk& chunk);
  void (*solve)(DeltaChunk& chunk, const DeltaValues& head);
};

}  // namespace tileq::cpu
