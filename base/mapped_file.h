#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "base/buffer.h"
#include "base/file_stamp.h"

namespace tileq {

// A whole regular file, read-only. Safe to share between threads.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const uint8_t* data() const { return static_cast<const uint8_t*>(memory_.get()); }
  int64_t size() const { return static_cast<int64_t>(memory_.get_deleter().bytes); }
  std::string_view text() const {
    return {static_cast<const char*>(memory_.get()), memory_.get_deleter().bytes};
  }

  // Maps the pages of a range at once, so that prefetches reach them.
  void populate(int64_t offset, int64_t bytes) const;
  // Hands the pages of a range back to the system. They are read again if touched. Refuses if
  // the file has changed, since what was read from them is then in doubt.
  void release(int64_t offset, int64_t bytes) const;

  // Copies a range and releases it, so that streaming a file does not grow the process.
  void take(int64_t offset, int64_t bytes, void* out) const;

  // A mapping shows what other programs write. These are for bytes that are read and not released.
  void check_unchanged() const { stamp_.check(); }
  static void check_all_unchanged();
  // The one that holds this address, if any does.
  static void check_unchanged_at(const void* address);

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* address) const;
  };

  FileStamp stamp_;
  std::unique_ptr<void, Unmap> memory_{nullptr, Unmap{0}};
};

}  // namespace tileq
