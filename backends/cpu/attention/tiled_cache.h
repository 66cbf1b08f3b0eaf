// The CPU's KV cache. Each head's slots are cut into tiles of 64. A tile holds its keys as
// [head size][slot], then its values as [slot][padded size], so that both are the right-hand side
// of a FloatProduct. In q8_0, each is followed by its scales as [group][slot].
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "backends/cpu/kernels/kernels.h"
#include "backends/half_range.h"
#include "backends/kv_cache.h"
#include "base/buffer.h"

namespace tileq::cpu {

class TiledCache final : public KvCache {
 public:
  struct Exponents {
    std::array<CacheExponents, kScoreTile> slots;
    bool matter;  // Whether any has been other than 0.
  };

  // A tile's keys, or its values.
  struct Vectors {
    uint8_t* elements;
    Half* scales;  // Null unless the elements are int8.

    Half* halves() const { return reinterpret_cast<Half*>(elements); }
    int8_t* codes() const { return reinterpret_cast<int8_t*>(elements); }
  };

  struct Tile {
    Vectors keys;
    Vectors values;
    Exponents& exponents;
  };

  TiledCache(const CacheShape& shape, const Limits& limits);

  int64_t bytes() const override { return memory_.size(); }
  int64_t padded_size() const { return padded_size_; }
  int64_t tiles() const { return slots() / kScoreTile; }
  // The one that holds the positions from 64 * index on.
  Tile tile(int64_t sequence, int64_t head, int64_t index) const {
    const int64_t at = head * tiles() + (index < tiles() ? index : index % tiles());
    uint8_t* start = memory_of(sequence) + at * tile_bytes_;
    return {keys_.in(start), values_.in(start), exponents_of(sequence)[at]};
  }
  int64_t tile_bytes() const { return tile_bytes_; }
  // The next tile, with steps so long that a FloatProduct's share of it covers any scales too.
  Lookahead after(const Tile& tile) const {
    const int64_t slot_bytes =
        shape().head_size * keys_.element_bytes + padded_size_ * values_.element_bytes;
    return {tile.keys.elements + tile_bytes_, nullptr, tile_bytes_ / kBlockRowPanels,
            64 * tile_bytes_ / (slot_bytes * kScoreTile)};
  }

  void store(const FloatKernels& kernels, const float* key, const float* value, const Tile& tile,
             int64_t slot) const;
  // What a vector with that exponent is multiplied by. NaN if it was not finite.
  static float factor_of(int exponent) {
    return exponent == CacheExponents::kNotFinite
               ? std::numeric_limits<float>::quiet_NaN()
               : std::bit_cast<float>(power_of_two_bits(exponent));
  }

  void copy(int64_t from, int64_t to, Extent extent) override;
  void save(int64_t sequence, Extent extent, uint8_t* out) const override;
  void load(int64_t sequence, Extent extent, const uint8_t* bytes) override;

 private:
  // Of keys or values, in bytes from the start of a tile.
  struct Offsets {
    int64_t element_bytes;
    int64_t elements;
    int64_t scales;
    int64_t end;

    Vectors in(uint8_t* tile) const {
      return {tile + elements, scales == end ? nullptr : reinterpret_cast<Half*>(tile + scales)};
    }
  };

  // Both return the vector's exponent.
  int store_key(const FloatKernels& kernels, const float* x, const Vectors& keys,
                int64_t slot) const;
  int store_value(const FloatKernels& kernels, const float* x, const Vectors& values,
                  int64_t slot) const;
  Offsets lay_out(CacheType type, int64_t start, int64_t size) const;
  Place place(int64_t head, int64_t slot) const override;
  int64_t used_tiles(Extent extent) const;
  // A sequence has all its tiles, and then all their exponents.
  uint8_t* memory_of(int64_t sequence) const { return memory_.data() + sequence * sequence_bytes_; }
  Exponents* exponents_of(int64_t sequence) const {
    return reinterpret_cast<Exponents*>(memory_of(sequence) + exponents_at_);
  }

  int64_t padded_size_;
  Offsets keys_;
  Offsets values_;
  int64_t tile_bytes_;
  int64_t exponents_at_;
  int64_t sequence_bytes_;
  Buffer memory_;
};

}  // namespace tileq::cpu
