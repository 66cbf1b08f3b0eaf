#include "backends/cuda/device_cache.h"

#include <vector>

#include "base/arithmetic.h"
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
    const int64_t size = vectors.is_coded ? 1 : 2;
    return Place::Vector{vectors.elements + index * padded_size_ * size, size,
                         vectors.scales + index * padded_size_ / kCacheGroup * 2, 2};
  };
  return {vector(view_.keys), vector(view_.values),
          view_.exponents + index * int64_t{sizeof(CacheExponents)}};
}

void DeviceCache::copy(int64_t from, int64_t to, Extent /*extent*/) {
  const auto turn = device_->take_turn();
  device_->copy(view_.memory_of(to), view_.memory_of(from), view_.sequence_bytes);
}

void DeviceCache::save(int64_t sequence, Extent extent, uint8_t* out) const {
  std::vector<uint8_t> memory(view_.sequence_bytes);
  const auto turn = device_->take_turn();
  device_->download(memory.data(), view_.memory_of(sequence), view_.sequence_bytes);
  device_->finish();
  save_from(memory.data(), extent, out);
}

void DeviceCache::load(int64_t sequence, Extent extent, const uint8_t* bytes) {
  std::vector<uint8_t> memory(view_.sequence_bytes);
  load_into(memory.data(), extent, bytes);
  const auto turn = device_->take_turn();
  device_->upload(view_.memory_of(sequence), memory.data(), view_.sequence_bytes);
}

}  // namespace tileq::cuda
