#include "backends/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "backends/half_range.h"
#include "base/arithmetic.h"
#include "base/half.h"

namespace tileq {

KvCache::KvCache(const CacheShape& shape, const Limits& limits)
    : shape_(shape),
      keys_(limits.keys),
      values_(limits.values),
      window_(shape.window > 0 ? std::min(shape.window, limits.context) : limits.context) {
  // A batch is stored whole before its first token looks back.
  const int64_t recent = std::min(std::max(limits.batch, limits.rewind), limits.context);
  slots_ = round_up(std::min(window_ - 1 + recent, limits.context), kSlotMultiple);
}

int64_t KvCache::earliest(int64_t length) const {
  return length <= slots_ ? 0 : length - slots_ + window_ - 1;
}

int64_t KvCache::first_held(Extent extent) const {
  return shape_.window == 0 ? 0 : std::max<int64_t>(0, extent.earliest - (shape_.window - 1));
}

int64_t KvCache::groups() const { return ceil_div(shape_.head_size, kCacheGroup); }

int64_t KvCache::record_bytes() const {
  int64_t bytes = sizeof(CacheExponents);
  for (const CacheType type : {keys_, values_}) {
    bytes += shape_.head_size * element_bytes(type);
    if (type == CacheType::kQ8_0) bytes += groups() * int64_t{sizeof(Half)};
  }
  return bytes;
}

int64_t KvCache::saved_bytes(Extent extent) const {
  return checked_product(shape_.heads * record_bytes(), extent.length - first_held(extent));
}

// The saved form has a record for each head and then each position: the exponents, the key and the
// value. A vector is its elements and then any scales. This calls move(offset in the sequence's
// memory, offset in the saved form, bytes) for all that the ring has room for.
template <class Move>
void KvCache::for_each_piece(Extent extent, const Move& move) const {
  const int64_t first = first_held(extent);
  int64_t saved = 0;
  const auto move_all = [&](int64_t start, int64_t stride, int64_t count, int64_t bytes) {
    if (stride == bytes) move(start, saved, count * bytes);
    for (int64_t i = 0; stride != bytes && i < count; ++i)
      move(start + i * stride, saved + i * bytes, bytes);
    saved += count * bytes;
  };
  const auto move_vector = [&](const Place::Vector& vector, CacheType type) {
    move_all(vector.elements, vector.element_stride, shape_.head_size, element_bytes(type));
    if (type == CacheType::kQ8_0)
      move_all(vector.scales, vector.scale_stride, groups(), sizeof(Half));
  };
  for (int64_t head = 0; head < shape_.heads; ++head) {
    const int64_t kept = std::max(first, extent.length - slots_);
    saved += (kept - first) * record_bytes();
    for (int64_t position = kept; position < extent.length; ++position) {
      const Place own = place(head, position % slots_);
      move_all(own.exponents, 0, 1, sizeof(CacheExponents));
      move_vector(own.key, keys_);
      move_vector(own.value, values_);
    }
  }
}

void KvCache::save_from(const uint8_t* memory, Extent extent, uint8_t* out) const {
  for_each_piece(extent, [&](int64_t held, int64_t saved, int64_t bytes) {
    std::memcpy(out + saved, memory + held, bytes);
  });
}

void KvCache::load_into(uint8_t* memory, Extent extent, const uint8_t* bytes) const {
  for_each_piece(extent, [&](int64_t held, int64_t saved, int64_t count) {
    std::memcpy(memory + held, bytes + saved, count);
  });
}

}  // namespace tileq
