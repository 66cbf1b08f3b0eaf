#include "base/mapped_file.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/fence.h"
#include "base/os/os.h"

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
    fail("cannot read ", os::to_utf8(path), ": ", why);
  };
  FileStatus status;
  os::Fault fault = os::status_of(path, status);
  if (const auto target = fault == ENOENT ? os::link_target(path) : std::nullopt)
    refuse("it is a link to " + os::to_utf8(*target) + ", which is missing");
  if (fault != 0) refuse(os::describe(fault));
  if (!status.is_regular()) refuse("it is not a regular file");

  int descriptor = -1;
  fault = os::open(path, os::Access::kRead, descriptor);
  if (fault != 0) refuse(os::describe(fault));
  stamp_ = FileStamp(path, descriptor);
  const auto size = static_cast<size_t>(stamp_.size());
  void* address = nullptr;
  if (size > 0) fault = os::map_file(descriptor, size + fence_bytes(), address);
  os::close(descriptor);
  if (fault != 0) refuse(os::describe(fault));
  if (size == 0) return;
  raise_fence(address, size);
  memory_ = {address, Unmap{size}};
  const std::lock_guard lock(mappings().mutex);
  mappings().files[data() + size] = this;
}

void MappedFile::Unmap::operator()(void* address) const {
  lower_fence(address, bytes);
  os::unmap_file(address, bytes + fence_bytes());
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
  os::populate(static_cast<uint8_t*>(memory_.get()) + offset, bytes);
}

void MappedFile::release(int64_t offset, int64_t bytes) const {
  // A fault maps its neighbours too, up to a huge page of them, so the range is widened to match.
  constexpr int64_t kGrain = 2 << 20;
  const int64_t first = std::max<int64_t>(0, offset / kGrain - 1) * kGrain;
  const int64_t end = std::min(size(), round_up(offset + bytes, kGrain));
  os::release(static_cast<uint8_t*>(memory_.get()) + first, end - first);
  check_unchanged();
}

void MappedFile::take(int64_t offset, int64_t bytes, void* out) const {
  check_unchanged();  // Touching what was cut off would be a bus error.
  std::memcpy(out, data() + offset, bytes);
  release(offset, bytes);
}

}  // namespace tileq
