// Blocks of queries, tiles of keys and values, and the attention of one to the other. None owns its
// memory. Queries and keys have a plain part and one that RoPE has turned, each with its own scale,
// since their sizes can be far apart.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/latent/host_cache.h"
#include "backends/cpu/packed_operands.h"

namespace tileq::cpu {

// A multiple of the kernel's six rows, whose scores fit the first-level cache.
inline constexpr int64_t kTileSlots = 96;

// Of one head, without padding.
struct HeadSizes {
  int64_t plain;
  int64_t turned;
  int64_t value;
};

// A vector for each slot of a tile.
struct PackedRows {
  PackedRows(int64_t length, Room& room);

  // `x` is padded.
  void put(int64_t slot, const float* x) const;
  // out[slot][lane], for an even number of slots.
  void multiply(int64_t slots, const PackedLanes& by, int64_t lanes, float* out, int64_t out_stride,
                bool adds, Upcoming& upcoming) const;

  const PackedKernels& kernels;
  int64_t size;  // With padding.
  int64_t stride;
  float* words;
  float* scales;
};

struct QueryBlock {
  QueryBlock() = default;
  QueryBlock(const HeadSizes& sizes, Room& room);

  // A block is filled by add(), in the order of the positions, and then closed.
  void add(const float* plain_part, const float* turned_part, float scale, int64_t position);
  void close();
  int64_t lanes() const { return round_up(count, 16); }
  int64_t end() const { return ends[count - 1]; }

  PackedLanes plain;
  PackedLanes turned;
  RunningSums results;
  std::array<int32_t, kBlockLanes> ends;  // The position after each query's own.
  int64_t count = 0;
};

class KeyTile {
 public:
  KeyTile(const HeadSizes& sizes, int64_t latent_size, Room& room);

  // Takes the positions from `first`, but none from `end` on. The latents are its keys' plain parts
  // and its values.
  void load(const HostLatentCache& cache, int64_t sequence, int64_t first, int64_t end);
  // The same, but the latents go to `latents`, and expand() has to follow.
  void load(const HostLatentCache& cache, int64_t sequence, int64_t first, int64_t end,
            const PackedRows& latents);
  // Both have a padded row for each slot, `stride` apart.
  void expand(const float* keys, const float* values, int64_t stride);

  int64_t slots() const { return slots_; }
  Upcoming& upcoming() { return upcoming_; }
  void attend(const QueryBlock& queries);

 private:
  void put_values(int64_t slot, const float* even, const float* odd) const;
  void hide_future(const QueryBlock& queries, int64_t slots) const;

  const PackedKernels& kernels_;
  PackedRows plain_;
  PackedRows turned_;
  int64_t value_size_;
  int64_t value_stride_;
  float* values_;  // A step is one slot, or a pair.
  float* value_scales_;
  float* records_;  // Two, as floats.
  float* scores_;
  float* weights_;
  float* weight_scales_;
  int64_t first_ = 0;
  int64_t slots_ = 0;  // Rounded up to an even number.
  Upcoming upcoming_;
};

}  // namespace tileq::cpu
