#include "base/buffer.h"

#include "base/error.h"
#include "base/fence.h"
#include "base/os/os.h"

namespace tileq {

Buffer::Buffer(int64_t bytes) {
  if (bytes == 0) return;
  const auto size = static_cast<size_t>(bytes);
  void* address = nullptr;
  if (const os::Fault fault = os::allocate_pages(size + fence_bytes(), address); fault != 0) {
    throw SystemError(concat("cannot allocate ", bytes, " bytes: ", os::describe(fault)));
  }
  raise_fence(address, size);
  memory_ = {address, Unmap{size}};
}

void Buffer::Unmap::operator()(void* address) const {
  lower_fence(address, bytes);
  os::free_pages(address, bytes + fence_bytes());
}

int64_t memory_limit() { return os::memory_limit(); }

int64_t available_memory() { return os::available_memory().value_or(memory_limit()); }

int64_t resident_memory() { return os::resident_memory(); }

}  // namespace tileq
