#include "backends/cuda/emulator/memory.h"

#include <cstring>
#include <new>

#include "base/error.h"

namespace tileq::cuda::emulator {

Allocation Memory::allocate(int64_t bytes) {
  static constexpr std::align_val_t kAlignment{256};
  constexpr int64_t kGap = 256;  // So that an overrun does not land in the next allocation.
  auto* start = static_cast<uint8_t*>(::operator new(bytes + kGap, kAlignment));
  std::memset(start, kPoison, bytes);
  allocations_[reinterpret_cast<uintptr_t>(start)] = {static_cast<size_t>(bytes)};
  used_bytes_ += bytes;
  return {start, [memory = shared_from_this(), bytes](uint8_t* freed) {
            memory->allocations_.erase(reinterpret_cast<uintptr_t>(freed));
            memory->recent_ = {};
            memory->used_bytes_ -= bytes;
            ::operator delete(freed, kAlignment);
          }};
}

const Region& Memory::search(const void* at, size_t bytes) {
  const auto after = allocations_.upper_bound(reinterpret_cast<uintptr_t>(at));
  const Region region = after == allocations_.begin()
                            ? Region{}
                            : Region{std::prev(after)->first, std::prev(after)->second.bytes,
                                     &std::prev(after)->second.is_written};
  if (!region.holds(at, bytes)) {
    fail("an access of ", bytes, " bytes is out of bounds, at byte ",
         reinterpret_cast<uintptr_t>(at) - region.start, " of an allocation of ", region.bytes);
  }
  return recent_[oldest_++ % recent_.size()] = region;
}

}  // namespace tileq::cuda::emulator
