// One thread's work item of a matmul: a few blocks of rows times a range of tokens, summed over all
// columns in order.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/activation_buffer.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/plan.h"

namespace tileq::cpu {

inline constexpr int64_t kMaxItemTokens = 512;
inline constexpr int64_t kMaxItemBlocks = 2;

struct BlockScratch {
  float sums[kMaxItemBlocks * kMaxItemTokens * kBlockRows];
  union {
    Tile tile;
    float floats[kSpanWeights * kBlockRows];
  };
  BfloatTile bfloats;
};

// A block of a matrix, or some of its rows: see WorkItem.
struct BlockSource {
  const Matrix* matrix;
  int64_t index;
  uint8_t* room;  // For Matrix::span.
  int first_row;
  int end_row;
};

struct BlockProduct {
  const Kernels& kernels;
  const Unpackers& unpackers;
  const Format& format;
  const Plan& plan;
  int64_t columns;
  std::span<const BlockSource> blocks;

  const ActivationBuffer& activations;  // Of the whole batch.
  int64_t batch_tokens;

  int64_t first_token;
  int64_t tokens;
  BlockScratch& scratch;

  // For each block, what to prefetch during its last tile, if not the block that follows it.
  std::span<const Lookahead> at_end{};

  // kBlockRows for each token.
  float* sums(int64_t block) const { return scratch.sums + block * tokens * kBlockRows; }
};

// Overwrites the sums.
void multiply(const BlockProduct& product);

}  // namespace tileq::cpu
