#include "backends/cpu/attention/tiled_cache.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "ggml/ops.h"

namespace tileq::cpu {

static_assert(KvCache::kSlotMultiple % kScoreTile == 0);

TiledCache::TiledCache(const CacheShape& shape, const Limits& limits)
    : KvCache(shape, limits),
      padded_size_(round_up(shape.head_size, 16)),
      keys_(lay_out(limits.keys, 0, shape.head_size)),
      values_(lay_out(limits.values, keys_.end, padded_size_)),
      tile_bytes_(values_.end),
      exponents_at_(checked_product(shape.heads * tiles(), tile_bytes_)),
      sequence_bytes_(exponents_at_ +
                      round_up(shape.heads * tiles() * int64_t{sizeof(Exponents)}, 64)),
      memory_(checked_product(limits.sequences, sequence_bytes_)) {}

TiledCache::Offsets TiledCache::lay_out(CacheType type, int64_t start, int64_t size) const {
  const int64_t scales = start + size * kScoreTile * element_bytes(type);
  const int64_t count = type == CacheType::kQ8_0 ? groups() * kScoreTile : 0;
  return {element_bytes(type), start, scales, scales + count * int64_t{sizeof(Half)}};
}

KvCache::Place TiledCache::place(int64_t head, int64_t slot) const {
  const int64_t index = head * tiles() + slot / kScoreTile;
  const int64_t own = slot % kScoreTile;
  const auto vector = [&](const Offsets& offsets, int64_t slot_stride, int64_t element_stride) {
    return Place::Vector{
        index * tile_bytes_ + offsets.elements + own * slot_stride * offsets.element_bytes,
        element_stride * offsets.element_bytes,
        index * tile_bytes_ + offsets.scales + own * int64_t{sizeof(Half)},
        kScoreTile * sizeof(Half)};
  };
  return {
      vector(keys_, 1, kScoreTile), vector(values_, padded_size_, 1),
      exponents_at_ + index * int64_t{sizeof(Exponents)} + own * int64_t{sizeof(CacheExponents)}};
}

void TiledCache::store(const FloatKernels& kernels, const float* key, const float* value,
                       const Tile& tile, int64_t slot) const {
  const int key_exponent = store_key(kernels, key, tile.keys, slot);
  const int value_exponent = store_value(kernels, value, tile.values, slot);
  tile.exponents.slots[slot] = CacheExponents::of(key_exponent, value_exponent);
  tile.exponents.matter |= key_exponent != 0 || value_exponent != 0;
}

int TiledCache::store_key(const FloatKernels& kernels, const float* x, const Vectors& keys,
                          int64_t slot) const {
  const int64_t size = shape().head_size;
  const auto transpose = [size](const auto& key, auto* column) {
    for (int64_t i = 0; i < size; ++i) column[i * kScoreTile] = key[i];
  };
  if (keys.scales == nullptr) {
    std::array<Half, kMaxHeadSize> key;
    const int exponent = kernels.to_halves(x, size, key.data());
    transpose(key, keys.halves() + slot);
    return exponent;
  }
  std::array<int8_t, kMaxHeadSize> key;
  const int exponent = kernels.to_codes(x, size, key.data(), keys.scales + slot);
  transpose(key, keys.codes() + slot);
  return exponent;
}

int TiledCache::store_value(const FloatKernels& kernels, const float* x, const Vectors& values,
                            int64_t slot) const {
  const int64_t size = shape().head_size;
  return values.scales == nullptr
             ? kernels.to_halves(x, size, values.halves() + slot * padded_size_)
             : kernels.to_codes(x, size, values.codes() + slot * padded_size_,
                                values.scales + slot);
}

// Of each head. The others' pages may never have been touched.
int64_t TiledCache::used_tiles(Extent extent) const {
  return std::min(tiles(), ceil_div(extent.length, kScoreTile));
}

void TiledCache::copy(int64_t from, int64_t to, Extent extent) {
  for (int64_t first = 0; first < shape().heads * tiles(); first += tiles()) {
    std::memcpy(memory_of(to) + first * tile_bytes_, memory_of(from) + first * tile_bytes_,
                used_tiles(extent) * tile_bytes_);
    std::copy_n(exponents_of(from) + first, used_tiles(extent), exponents_of(to) + first);
  }
}

void TiledCache::save(int64_t sequence, Extent extent, uint8_t* out) const {
  save_from(memory_of(sequence), extent, out);
}

void TiledCache::load(int64_t sequence, Extent extent, const uint8_t* bytes) {
  load_into(memory_of(sequence), extent, bytes);
  for (int64_t head = 0; head < shape().heads; ++head) {
    for (int64_t index = 0; index < used_tiles(extent); ++index) {
      Exponents& own = tile(sequence, head, index).exponents;
      own.matter = std::ranges::any_of(
          own.slots, [](CacheExponents each) { return each.key != 0 || each.value != 0; });
    }
  }
}

}  // namespace tileq::cpu
