#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "base/cgroup.h"
#include "base/error.h"
#include "base/fence.h"

namespace tileq {
namespace {

// The number after that word, in bytes.
std::optional<int64_t> kibibytes_in(const char* path, std::string_view label) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> number) return number << 10;
  }
  return {};
}

}  // namespace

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
  return std::min(int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE),
                  memory_quota().value_or(INT64_MAX));
}

int64_t available_memory() {
  return kibibytes_in("/proc/meminfo", "MemAvailable:").value_or(memory_limit());
}

int64_t resident_memory() { return kibibytes_in("/proc/self/status", "RssAnon:").value_or(0); }

}  // namespace tileq
