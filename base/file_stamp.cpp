#include "base/file_stamp.h"

#include <fcntl.h>
#include <unistd.h>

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
  // A model may have more shards than a process may have descriptors. The rest go by their names.
  const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (own < 0) return;
  descriptor_ = {new int(own), [](const int* held) {
                   close(*held);
                   delete held;
                 }};
  if (own > sysconf(_SC_OPEN_MAX) / 4) descriptor_.reset();
}

void FileStamp::check() const {
  if (!S_ISREG(status_.st_mode)) return;
  struct stat now {};
  const bool has_its_name = stat(path_.c_str(), &now) == 0 && identity(now) == identity(status_);
  if (!has_its_name && (!descriptor_ || fstat(*descriptor_, &now) != 0)) return;
  // `cp -p` can put the modification time back, but not the time of the last change.
  const bool is_unexplained = has_its_name && last_change(now) != last_change(status_) &&
                              attributes(now) == attributes(status_);
  if (contents(now) != contents(status_) || is_unexplained) {
    throw SystemError(concat(path_.string(), " changed while it was being read"));
  }
}

}  // namespace tileq
