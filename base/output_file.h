#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <utility>

namespace tileq {

// Files that must not be written over, under any name or link.
class Inputs {
 public:
  explicit Inputs(std::span<const std::filesystem::path> paths);

  void refuse(const std::filesystem::path& output) const;

 private:
  std::map<std::pair<uint64_t, uint64_t>, std::filesystem::path> paths_;  // By device and inode.
};

// A file that appears under its name only once it is whole. Until commit() the bytes go to a
// temporary file beside it, which the destructor removes.
class OutputFile {
 public:
  // Reserves `bytes` on the disk, so that a full one is reported before any work. Refuses a path
  // that is one of `inputs` under any name, or that exists and is not a regular file.
  OutputFile(const std::filesystem::path& path, int64_t bytes,
             std::span<const std::filesystem::path> inputs = {});
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  // Bytes that are never written read as zero.
  void write(int64_t offset, const void* data, int64_t bytes);
  // Drops what lies beyond `bytes`.
  void cut(int64_t bytes);
  // Waits until the bytes are on the disk, which commit() does too.
  void flush();
  void commit();
  // Gives up the descriptor, and any lock, until the next use. A process may hold only so many.
  void rest();

  // Moves the unfinished file to `path`, where it stays unless it is committed or discarded.
  // Refuses to replace one that another process is writing.
  void keep_as(const std::filesystem::path& path);
  void discard();

 private:
  int descriptor();
  void check(int error_number);

  std::filesystem::path path_;
  std::filesystem::path temporary_;                    // Empty once committed or discarded.
  std::optional<std::filesystem::perms> permissions_;  // Of the file that it replaces.
  int descriptor_ = -1;
  bool kept_ = false;
};

// Refuses now what OutputFile would refuse later.
void check_writable(const std::filesystem::path& path,
                    std::span<const std::filesystem::path> inputs);

void write_whole_file(const std::filesystem::path& path, std::string_view bytes,
                      std::span<const std::filesystem::path> inputs);

}  // namespace tileq
