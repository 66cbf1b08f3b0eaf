// Blocks of queries, tiles of keys and values, and the attention of one to the other. None owns its
// memory. Queries and keys have a plain part and one that RoPE has turned, each with its own scale,
// since their sizes can be far apart.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/latent/host_cache.h"

namespace tileq::cpu {

// A multiple of the kernel's six rows, whose scores fit the first-level cache.
inline constexpr int64_t kTileSlots = 96;

// Hands out consecutive pieces of some memory. Given none, it only measures them.
class Room {
 public:
  Room(uint8_t* memory, const PackedKernels& packed) : kernels(packed), memory_(memory) {}

  const PackedKernels& kernels;

  uint8_t* take_bytes(int64_t count) {
    uint8_t* piece = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count, 64);
    return piece;
  }
  float* take(int64_t floats) { return reinterpret_cast<float*>(take_bytes(4 * floats)); }
  int64_t used() const { return used_; }

 private:
  uint8_t* memory_;
  int64_t used_ = 0;
};

// Of one head, without padding.
struct HeadSizes {
  int64_t plain;
  int64_t turned;
  int64_t value;
};

constexpr int64_t padded(int64_t size) { return round_up(size, kCacheGroup); }

// Up to kBlockLanes vectors, one to a lane.
struct PackedLanes {
  PackedLanes() = default;
  PackedLanes(int64_t length, Room& room);

  // Of x[0], x[stride] and so on, times `factor`.
  void put(int64_t lane, const float* x, int64_t stride = 1, float factor = 1) const;
  void clear(int64_t first_lane, int64_t end_lane) const;

  const PackedKernels* kernels;
  int64_t size;
  int64_t steps;
  float* words;
  float* scales;
  float* spare;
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

// A block's running softmax: rows of kBlockLanes.
struct RunningSums {
  static int64_t floats(int64_t value_size) { return (padded(value_size) + 2) * kBlockLanes; }

  float* reference() const { return memory; }
  float* totals() const { return memory + kBlockLanes; }
  float* sums() const { return totals() + kBlockLanes; }

  void start() const;
  // Takes in the sums over other positions.
  void merge(const RunningSums& other, int64_t lanes) const;
  void write(int64_t lane, float* out) const;

  float* memory;
  int64_t value_size;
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
