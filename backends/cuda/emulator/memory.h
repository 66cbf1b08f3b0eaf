#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "backends/cuda/device.h"

namespace tileq::cuda::emulator {

// What memory holds before it is written: NaN as a float of any size.
inline constexpr uint8_t kPoison = 0xFF;

struct Region {
  uintptr_t start = 0;
  size_t bytes = 0;
  bool* is_written = nullptr;  // By a kernel, since the last upload. Weights never are.

  bool holds(const void* at, size_t count) const {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(at) - start;
    return offset < bytes && count <= bytes - offset;
  }
};

// Global memory. It knows every allocation to the byte.
class Memory : public std::enable_shared_from_this<Memory> {
 public:
  Allocation allocate(int64_t bytes);
  int64_t used_bytes() const { return used_bytes_; }

  // Refuses bytes that do not lie within one allocation.
  const Region& check(const void* at, size_t bytes) {
    for (const Region& region : recent_) {
      if (region.holds(at, bytes)) return region;
    }
    return search(at, bytes);
  }

 private:
  struct Held {
    size_t bytes;
    bool is_written = false;
  };

  const Region& search(const void* at, size_t bytes);

  std::map<uintptr_t, Held> allocations_;
  std::array<Region, 4> recent_{};
  size_t oldest_ = 0;
  int64_t used_bytes_ = 0;
};

}  // namespace tileq::cuda::emulator
