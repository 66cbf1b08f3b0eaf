#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "base/file_status.h"

namespace tileq {

// Tells whether another program has written to a file since it was opened. Replacing the file by
// renaming another over it does not count, since the open one stays as it was.
class FileStamp {
 public:
  FileStamp() = default;
  // The file must stay open or mapped, or another could be given its inode.
  FileStamp(const std::filesystem::path& path, int descriptor);

  int64_t size() const { return status_.size; }
  // Throws a SystemError if it has changed. Pipes and devices never do.
  void check() const;

 private:
  std::filesystem::path path_;
  FileStatus status_;
  std::shared_ptr<const int> descriptor_;  // Its own, unless the process is short of them.
};

}  // namespace tileq
