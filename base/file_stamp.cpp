#include "base/file_stamp.h"

#include <tuple>

#include "base/error.h"
#include "base/os/os.h"

namespace tileq {
namespace {

auto contents(const FileStatus& file) { return std::tie(file.size, file.written); }
auto attributes(const FileStatus& file) {
  return std::tie(file.permissions, file.links, file.owners);
}

}  // namespace

FileStamp::FileStamp(const std::filesystem::path& path, int descriptor) {
  std::error_code ignored;
  path_ = std::filesystem::absolute(path, ignored);
  os::status_of(descriptor, status_);
  // A model may have more shards than a process may have descriptors. The rest go by their names.
  const std::optional<int> own = os::duplicate_if_plenty(descriptor);
  if (!own) return;
  descriptor_ = {new int(*own), [](const int* held) {
                   os::close(*held);
                   delete held;
                 }};
}

void FileStamp::check() const {
  if (!status_.is_regular()) return;
  FileStatus now;
  const bool has_its_name = os::status_of(path_, now) == 0 && now.identity == status_.identity;
  if (!has_its_name && (!descriptor_ || os::status_of(*descriptor_, now) != 0)) return;
  // `cp -p` can put the modification time back, but not the time of the last change.
  const bool is_unexplained =
      has_its_name && now.changed != status_.changed && attributes(now) == attributes(status_);
  if (contents(now) != contents(status_) || is_unexplained) {
    throw SystemError(concat(os::to_utf8(path_), " changed while it was being read"));
  }
}

}  // namespace tileq
