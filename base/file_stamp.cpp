#include "base/file_stamp.h"

#include <tuple>

#include "base/error.h"

namespace tileq {
namespace {

auto identity(const struct stat& file) { return std::tie(file.st_dev, file.st_ino); }
auto contents(const struct stat& file) {
  return std::tie(file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec);
}
auto attributes(const struct stat& file) {
  return std::tie(file.st_mode, file.st_nlink, file.st_uid, file.st_gid);
}
auto last_change(const struct stat& file) {
  return std::tie(file.st_ctim.tv_sec, file.st_ctim.tv_nsec);
}

}  // namespace

FileStamp::FileStamp(const std::filesystem::path& path, int descriptor) {
  std::error_code ignored;
  path_ = std::filesystem::absolute(path, ignored);
  fstat(descriptor, &status_);
}

// By name, since a model may have more shards than a process may have descriptors.
void FileStamp::check() const {
  struct stat now {};
  if (!S_ISREG(status_.st_mode) || stat(path_.c_str(), &now) != 0) return;
  if (identity(now) != identity(status_)) return;
  // `cp -p` can put the modification time back, but not the time of the last change.
  const bool is_unexplained =
      last_change(now) != last_change(status_) && attributes(now) == attributes(status_);
  if (contents(now) != contents(status_) || is_unexplained) {
    throw SystemError(concat(path_.string(), " changed while it was being read"));
  }
}

}  // namespace tileq
