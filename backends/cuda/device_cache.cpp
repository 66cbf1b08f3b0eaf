#include "backends/cuda/device_cache.h"

#include "base/arithmetic.h"
#include "base/buffer.h"
#include "base/half.h"

namespace tileq::cuda {

static_assert(KvCache::kSlotMultiple % kAttentionPositions == 0);

DeviceCache::DeviceCache(std::shared_ptr<Device> device, const CacheShape& shape,
                         const Limits& limits)
    : KvCache(shape, limits),
      device_(std::move(device)),
      padded_size_(padded_head_size(static_cast<int>(shape.head_size))) {
  const int64_t vectors = shape.heads * slots();
  const int64_t elements = checked_product(vectors, padded_size_);
  int64_t end = 0;
  const auto lay_out = [&](CacheType type) {
    const CacheVectors own{end, end + elements * element_bytes(type), type == CacheType::kQ8_0};
    end = own.scales + (own.is_coded ? elements / kCacheGroup * int64_t{sizeof(Half)} : 0);
    return own;
  };
  view_.keys = lay_out(limits.keys);
  view_.values = lay_out(limits.values);
  view_.exponents = end;
  view_.sequence_bytes = end + vectors * int64_t{sizeof(CacheExponents)};
  view_.slots = static_cast<int>(slots());
  view_.window = static_cast<int>(window());
  bytes_ = checked_product(limits.sequences, view_.sequence_bytes);
}

void DeviceCache::allocate() {
  memory_ = device_->allocate(bytes_);
  view_.memory = memory_.get();
  device_->clear(view_.memory, bytes_);
}

KvCache::Place DeviceCache::place(int64_t head, int64_t slot) const {
  const int64_t index = head * slots() + slot;
  const auto vector = [&](const CacheVectors& vectors) {
    const int64_t size = element_bytes(vectors.is_coded ? CacheType::kQ8_0 : CacheType::kF16);
    return Place::Vector{vectors.elements + index * padded_size_ * size, size,
                         vectors.scales + index * padded_size_ / kCacheGroup * 2, 2};
  };
  return {vector(view_.keys), vector(view_.values),
          view_.exponents + index * int64_t{sizeof(CacheExponents)}};
}

// Calls move(offset, bytes) for the parts of a sequence's memory that hold any of its positions.
template <class Move>
void DeviceCache::for_each_used(Extent extent, const Move& move) const {
  if (extent.length >= slots()) return move(0, view_.sequence_bytes);
  for (int64_t head = 0; head < shape().heads && extent.length > 0; ++head) {
    const Place first = place(head, 0);
    const Place end = place(head, extent.length);
    move(first.key.elements, end.key.elements - first.key.elements);
    move(first.value.elements, end.value.elements - first.value.elements);
    if (view_.keys.is_coded) move(first.key.scales, end.key.scales - first.key.scales);
    if (view_.values.is_coded) move(first.value.scales, end.value.scales - first.value.scales);
    move(first.exponents, end.exponents - first.exponents);
  }
}

void DeviceCache::copy(int64_t from, int64_t to, Extent extent) {
  const auto turn = device_->take_turn();
  for_each_used(extent, [&](int64_t at, int64_t bytes) {
    device_->copy(view_.memory_of(to) + at, view_.memory_of(from) + at, bytes);
  });
}

// Here and below, only the pages of the host's buffer that are used take memory.
void DeviceCache::save(int64_t sequence, Extent extent, uint8_t* out) const {
  const Buffer memory(view_.sequence_bytes);
  const auto turn = device_->take_turn();
  for_each_used(extent, [&](int64_t at, int64_t bytes) {
    device_->download(memory.data() + at, view_.memory_of(sequence) + at, bytes);
  });
  device_->finish();
  save_from(memory.data(), extent, out);
}

void DeviceCache::load(int64_t sequence, Extent extent, const uint8_t* saved) {
  const Buffer memory(view_.sequence_bytes);
  load_into(memory.data(), extent, saved);
  const auto turn = device_->take_turn();
  for_each_used(extent, [&](int64_t at, int64_t bytes) {
    device_->upload(view_.memory_of(sequence) + at, memory.data() + at, bytes);
  });
}

}  // namespace tileq::cuda
