#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/fence.h"

namespace tileq {
namespace {

struct Mappings {
  std::mutex mutex;
  std::map<const void*, const MappedFile*> files;  // By where they end.
};

// Never destroyed, since other threads may outlive main().
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& why) {
    fail("cannot read ", path.string(), ": ", why);
  };
  std::error_code error;
  const bool regular = std::filesystem::is_regular_file(path, error);
  if (error == std::errc::no_such_file_or_directory && std::filesystem::is_symlink(path)) {
    refuse("it is a link to " + std::filesystem::read_symlink(path).string() +
           ", which is missing");
  }
  if (!regular) refuse(error ? error.message() : "it is not a regular file");

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) refuse(std::strerror(errno));
  stamp_ = FileStamp(path, descriptor);
  const auto size = static_cast<size_t>(stamp_.size());
  void* address = size == 0
                      ? nullptr
                      : mmap(nullptr, size + fence_bytes(), PROT_READ, MAP_SHARED, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) refuse(std::strerror(cause));
  if (size == 0) return;
  raise_fence(address, size);
  memory_ = {address, Buffer::Unmap{size}};
  const std::lock_guard lock(mappings().mutex);
  mappings().files[data() + size] = this;
}

MappedFile::~MappedFile() {
  const std::lock_guard lock(mappings().mutex);
  mappings().files.erase(data() + size());
}

void MappedFile::check_all_unchanged() {
  const std::lock_guard lock(mappings().mutex);
  for (const auto& entry : mappings().files) entry.second->check_unchanged();
}

void MappedFile::check_unchanged_at(const void* address) {
  const std::lock_guard lock(mappings().mutex);
  const auto found = mappings().files.upper_bound(address);
  if (found != mappings().files.end() && found->second->data() <= address)
    found->second->check_unchanged();
}

void MappedFile::populate(int64_t offset, int64_t bytes) const {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which headers before Linux 5.14 lack.
  const int64_t first = offset / getpagesize() * getpagesize();
  madvise(static_cast<uint8_t*>(memory_.get()) + first, offset + bytes - first, kPopulateRead);
}

void MappedFile::release(int64_t offset, int64_t bytes) const {
  // A fault maps its neighbours too, up to a huge page of them, so the range is widened to match.
  constexpr int64_t kGrain = 2 << 20;
  const int64_t first = std::max<int64_t>(0, offset / kGrain - 1) * kGrain;
  const int64_t end = std::min(size(), round_up(offset + bytes, kGrain));
  madvise(static_cast<uint8_t*>(memory_.get()) + first, end - first, MADV_DONTNEED);
  check_unchanged();
}

void MappedFile::take(int64_t offset, int64_t bytes, void* out) const {
  check_unchanged();  // Touching what was cut off would be a bus error.
  std::memcpy(out, data() + offset, bytes);
  release(offset, bytes);
}

}  // namespace tileq
