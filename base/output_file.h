#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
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

// The endings of the files that an output has while it is unfinished. A draft is of no use to a
// later run, and a partial file holds finished work.
inline constexpr std::string_view kDraftEnding = ".tileq-draft";
inline constexpr std::string_view kPartialEnding = ".tileq-partial";

// The output's name with `ending`, in its real folder. Shards after the first add their numbers.
std::filesystem::path beside(const std::filesystem::path& output, std::string_view ending,
                             size_t shard = 0);

// A file that appears under its name only once it is whole. Until commit() the bytes go to a draft
// beside it, which the destructor removes, or else the next run that writes the same output.
class OutputFile {
 public:
  // Reserves `bytes` on the disk, so that a full one is reported before any work. Refuses a path
  // that is one of `inputs` under any name, that exists and is not a regular file, or that another
  // process is writing.
  OutputFile(const std::filesystem::path& path, int64_t bytes,
             std::span<const std::filesystem::path> inputs = {});
  // One shard of `output`, which names its draft. The lock of the first guards them all.
  OutputFile(const std::filesystem::path& path, const std::filesystem::path& output, size_t shard);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  // With any link followed.
  const std::filesystem::path& path() const { return path_; }

  void reserve(int64_t bytes);
  // Bytes that are never written read as zero.
  void write(int64_t offset, const void* data, int64_t bytes);
  void read(int64_t offset, void* data, int64_t bytes);
  // Drops what lies beyond `bytes`.
  void cut(int64_t bytes);
  // Waits until the bytes are on the disk, which commit() does too.
  void flush();
  void commit();
  // Gives up the descriptor, and the lock, until the next use. A process may hold only so many.
  void rest();

  // Makes the draft the output's partial file, which stays unless it is committed or discarded.
  void keep();
  void discard();

 private:
  void create_draft();
  void move_to(const std::filesystem::path& path);
  int descriptor();
  void check(int fault);

  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::filesystem::path draft_;
  std::filesystem::path current_;        // One of those two. Empty once committed or discarded.
  std::optional<uint32_t> permissions_;  // Of the file that it replaces.
  int descriptor_ = -1;
};

// While it is held, other threads neither create, rename nor remove drafts.
std::unique_lock<std::recursive_mutex> lock_drafts();
// For a process that is about to end without running its destructors.
void remove_drafts();

// Waits until all that was written to the file system of this folder is on its disk.
void flush_disk_of(const std::filesystem::path& folder);

// Refuses now what write_whole_file() would refuse later.
void check_writable(const std::filesystem::path& path,
                    std::span<const std::filesystem::path> inputs);

// Replaces a regular file, but adds to a pipe, a device or a stream such as /dev/stdout.
void write_whole_file(const std::filesystem::path& path, std::string_view bytes,
                      std::span<const std::filesystem::path> inputs);

}  // namespace tileq
