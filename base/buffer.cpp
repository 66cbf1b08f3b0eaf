#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "base/error.h"
#include "base/fence.h"

namespace tileq {

Buffer::Buffer(int64_t bytes) {
  if (bytes == 0) return;
  const auto size = static_cast<size_t>(bytes);
  void* address = mmap(nullptr, size + fence_bytes(), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    throw SystemError(concat("cannot allocate ", bytes, " bytes: ", std::strerror(errno)));
  }
  madvise(address, size, MADV_HUGEPAGE);
  raise_fence(address, size);
  memory_ = {address, Unmap{size}};
}

void Buffer::Unmap::operator()(void* address) const {
  lower_fence(address, bytes);
  munmap(address, bytes + fence_bytes());
}

int64_t memory_limit() {
  int64_t bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    int64_t limit = 0;
    if (std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace tileq
