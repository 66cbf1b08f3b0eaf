// What the kernels of a gated delta net are given, in the manner of arguments.h.
#pragma once

#include "backends/cuda/arguments.h"
#include "ggml/delta_heads.h"

namespace tileq::cuda {

struct ConvolutionArguments {
  Rows x;
  const float* weights;  // [tap][channel]
  float* state;          // [sequence][history][channel], oldest first.
  BatchView batch;
  float* out;
  int width;
  int history;  // The taps, less one.
  bool keeps;   // Each part is one token, so the thread that reads a history also renews it.
};

// Four lanes hold a column of a head's matrix, and a block has this many columns.
inline constexpr int kDeltaColumnLanes = 4;
inline constexpr int kDeltaBlockColumns = 32;

struct alignas(16) DeltaToken {
  static constexpr int32_t kMissing = -1;  // The last chunk of a part may be short.

  float since_start;  // The product of the chunk's decays, up to and including the token's own.
  float until_end;    // Of those after its own.
  float strength;
  int32_t index;  // In the batch.
};

// What the first kernel of kernels/delta_chunks.h leaves for the second. A chunk's record has
//
//   for each key head      its vectors: K, then Q
//   for each value head    its factors: T, then P, then a DeltaToken for each token
//
// Each matrix is 16 rows of high fp16 and 16 of low. Rows are padded, so that in shared memory
// eight of them fall in different banks.
struct DeltaChunks {
  static constexpr int kTokens = 16;
  static constexpr int kKeySize = 128;  // Shorter keys are padded to it.
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarpLanes;

  static constexpr int kVectorPitch = 2 * kKeySize + 16;
  static constexpr int kVectorBytes = 4 * kTokens * kVectorPitch;
  static constexpr int kTrianglePitch = 2 * kTokens + 16;
  static constexpr int kTriangleBytes = 2 * kTokens * kTrianglePitch;
  static constexpr int kFactorBytes = 2 * kTriangleBytes + kTokens * int{sizeof(DeltaToken)};
  static constexpr int kOverlapBytes = 2 * kTokens * kTokens * 4;
  static constexpr int kStageBytes = kVectorBytes + kFactorBytes;

  uint8_t* records;
  int of_longest_part;

  static constexpr int vectors_at(int key_head) { return key_head * kVectorBytes; }
  static constexpr int factors_at(const DeltaHeads& heads, int value_head) {
    return vectors_at(heads.key_heads) + value_head * kFactorBytes;
  }
  static constexpr int token_at(int t) { return 2 * kTriangleBytes + t * int{sizeof(DeltaToken)}; }

  // The records of so many tokens in so many parts, each of which may end in a short chunk.
  static constexpr int64_t bytes(const DeltaHeads& heads, int64_t tokens, int64_t parts) {
    return (tokens / kTokens + parts) * factors_at(heads, heads.value_heads);
  }
  constexpr uint8_t* record(const DeltaHeads& heads, const PartView& part, int part_index,
                            int chunk) const {
    return records + bytes(heads, part.first + chunk * kTokens, part_index);
  }
};

struct DeltaRuleArguments {
  const float* x;
  Rows forgetting;
  Rows writing;
  const float* rates;
  const float* bias;
  float* state;
  BatchView batch;
  float* out;
  DeltaHeads heads;
  int least_chunked;  // Parts of fewer tokens are the recurrent kernel's.
  DeltaChunks chunks;
};

}  // namespace tileq::cuda
