#pragma once

#include <memory>

#include "backends/cuda/device.h"
#include "backends/kv_cache.h"

namespace tileq::cuda {

// A KV cache on the device, laid out as CacheView says.
class DeviceCache final : public KvCache {
 public:
  // Only measures it.
  DeviceCache(std::shared_ptr<Device> device, const CacheShape& shape, const Limits& limits);
  int64_t bytes() const override { return bytes_; }
  void allocate() override;

  const CacheView& view() const { return view_; }

  void copy(int64_t from, int64_t to, Extent extent) override;
  void save(int64_t sequence, Extent extent, uint8_t* out) const override;
  void load(int64_t sequence, Extent extent, const uint8_t* saved) override;

 private:
  Place place(int64_t head, int64_t slot) const override;
  template <class Move>
  void for_each_used(Extent extent, const Move& move) const;

  std::shared_ptr<Device> device_;
  int64_t padded_size_;
  CacheView view_{};
  int64_t bytes_;
  Allocation memory_;
};

}  // namespace tileq::cuda
