// What every kind of attention hands to the kernels of kernels/packed.h. None owns its memory.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/packed.h"
#include "backends/half_range.h"
#include "base/arithmetic.h"

namespace tileq::cpu {

// Rows a power of two apart would all fall in a few sets of the first-level cache.
inline constexpr int64_t kRowPadding = 16;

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

// A word pairs each value with the one half the vector further on. Returns the scale.
float pack_vector(const PackedKernels& kernels, const float* x, int64_t size, float* words);

}  // namespace tileq::cpu
