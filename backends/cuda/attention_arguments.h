// What the kernels of attention are given, in the manner of arguments.h.
#pragma once

#include "backends/cuda/arguments.h"
#include "backends/half_range.h"
#include "ggml/temperature.h"

namespace tileq::cuda {

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionPositions = 32;  // At a time.
inline constexpr int kMaxHeadSize = 512;

inline constexpr int kStoreWarps = 4;

constexpr int padded_head_size(int size) {
  return size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : kMaxHeadSize;
}

// A cache's keys or its values, in bytes from the start of a sequence's memory.
struct CacheVectors {
  int64_t elements;  // [key head][slot][padded size], of fp16 or else of int8.
  int64_t scales;    // An fp16 for each kCacheGroup of the int8.
  bool is_coded;
};

// See backends/kv_cache.h.
struct CacheView {
  uint8_t* memory;
  int64_t sequence_bytes;
  CacheVectors keys;
  CacheVectors values;
  int64_t exponents;  // [key head][slot] of CacheExponents.
  int slots;
  int window;

  constexpr uint8_t* memory_of(int64_t sequence) const {
    return memory + sequence * sequence_bytes;
  }
};

inline constexpr int kMostSplits = kWarpLanes;

// Blocks that split the positions each leave, for a head, its sums, their largest score and the
// total of their weights. With one split, the results go straight to `out`.
struct SplitSums {
  float* out;
  float* workspace;
  int64_t heads;  // Of all tokens.
  int size;
  int splits;

  constexpr float* of(int split, int64_t head) const {
    return workspace + (split * heads + head) * (size + 2);
  }
};

struct AttentionArguments {
  Vectors queries;
  Vectors keys;
  Vectors values;
  CacheView cache;
  BatchView batch;
  SplitSums sums;
  // Unless null, there is one at zero for each block of a split, and the last to end merges them.
  int32_t* counters;
  bool stores;  // Each part is one token, whose keys and values are not yet in the cache.
  int heads;
  int key_heads;
  int head_size;
  int padded_size;
  int part_blocks;  // For each part of the batch, along the grid's x.
  int query_tiles;  // In a block. Each is 16 queries that share a key head.
  float score_scale;
  float soft_cap;      // Of base-2 scores, or 0.
  const float* sinks;  // Base-2 logits, or null.
  bool chunked;
  Temperature temperature;
};

constexpr int attention_pitch(int padded_size) { return 2 * padded_size + 16; }
// The sums of the largest heads would not fit in one warp's registers, so two warps share a tile of
// queries. Nor would a second stage of their keys and values fit in 99 KiB of shared memory.
constexpr int warps_to_a_tile(int padded_size) { return padded_size > 256 ? 2 : 1; }
constexpr int attention_stages(int padded_size) { return padded_size > 256 ? 1 : 2; }
constexpr int attention_shared_bytes(int padded_size, int query_tiles) {
  return 2 * (16 * query_tiles + attention_stages(padded_size) * kAttentionPositions) *
         attention_pitch(padded_size);
}

}  // namespace tileq::cuda
