#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

#include "base/file_stamp.h"

namespace tileq {

// A UTF-8 file or pipe that is read only as far as it is needed.
class TextFile {
 public:
  explicit TextFile(const std::filesystem::path& path);

  // About its first `bytes`, in whole characters and without a byte order mark. Refuses other
  // encodings, and a file that changes meanwhile.
  std::string start(size_t bytes);
  // Whether that was all of it.
  bool is_within(size_t bytes) const { return has_ended_ && bytes_.size() <= bytes; }

 private:
  void read_to(size_t bytes);

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  FileStamp stamp_;
  std::string bytes_;
  bool has_ended_ = false;
};

}  // namespace tileq
