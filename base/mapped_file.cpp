#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/fence.h"

namespace tileq {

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
  const size_t size = std::filesystem::file_size(path, error);
  if (error) refuse(error.message());
  if (size == 0) return;

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) refuse(std::strerror(errno));
  void* address = mmap(nullptr, size + fence_bytes(), PROT_READ, MAP_SHARED, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) refuse(std::strerror(cause));
  raise_fence(address, size);
  memory_ = {address, Buffer::Unmap{size}};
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
}

void MappedFile::take(int64_t offset, int64_t bytes, void* out) const {
  std::memcpy(out, data() + offset, bytes);
  release(offset, bytes);
}

}  // namespace tileq
