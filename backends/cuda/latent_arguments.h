// What the kernels of latent attention are given.
#pragma once

#include "backends/cuda/attention_arguments.h"
#include "backends/latent_record.h"

namespace tileq::cuda {

inline constexpr int kLatentWarps = 4;
inline constexpr int kLatentQueries = 16;                  // For each block.
inline constexpr int kLatentPositions = 8 * kLatentWarps;  // At a time.
inline constexpr int kMaxLatentSize = 512;

// A block's shared memory. Rows of fp16 are laid out like a record's elements.
struct LatentShared {
  int pitch;

  constexpr explicit LatentShared(const LatentRecord& record) : pitch(2 * record.elements() + 16) {}

  constexpr int position_at(int slot) const { return slot * pitch; }
  // A query is the sum of two rows, kLatentQueries apart.
  constexpr int query_at(int row) const { return (kLatentPositions + row) * pitch; }
  // In the padding of its row: one for the latent's part, and one for the turned.
  constexpr int query_scale_at(int query, int part) const {
    return query_at(query + 1) - 16 + 4 * part;
  }
  constexpr int score_at(int query, int slot) const {
    return query_at(2 * kLatentQueries) + 4 * (query * (kLatentPositions + 8) + slot);
  }
  constexpr int bytes() const { return score_at(kLatentQueries, 0); }
};

struct LatentArguments {
  Vectors queries;
  Vectors turned_queries;
  Vectors latents;
  Vectors turned_keys;
  uint8_t* cache;
  int64_t sequence_bytes;
  LatentRecord record;
  BatchView batch;
  SplitSums sums;
  bool stores;  // As in AttentionArguments.
  int heads;
  int part_blocks;
  float score_scale;  // For base-2 scores.

  constexpr uint8_t* record_at(int64_t sequence, int64_t position) const {
    return cache + sequence * sequence_bytes + position * record.bytes();
  }
};

}  // namespace tileq::cuda
