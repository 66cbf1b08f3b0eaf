// Where a long job keeps what memory cannot hold, what other ranks need, and what --resume reuses.
//
// Each file is written once, by one rank, and gets its name only when it is whole. That is all that
// a network file system can be trusted with. It ends with a checksum, so a damaged one counts as
// absent. Names include a hash of all that the contents follow from.
#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "base/error.h"
#include "base/output_file.h"
#include "pipeline/monitor.h"
#include "pipeline/ranks.h"

namespace tileq {

inline constexpr std::string_view kWorkEnding = ".tileq-work";

// For a job that has no output to work beside: tileq's folder in the user's cache.
std::filesystem::path cache_folder();

// Refuses unless the disk of `path`, which need not exist, has that many bytes free.
void check_room(const std::filesystem::path& path, int64_t bytes);

template <class T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

class WorkFolder {
 public:
  // One in memory, for a job that needs no disk. Nothing of it outlives the job.
  WorkFolder() = default;
  // Every rank must call it. Refuses a folder that another job is using, that some rank cannot see,
  // or whose disk has no room for `bytes` in it.
  WorkFolder(std::filesystem::path path, int64_t bytes, Ranks& ranks);
  // It stays if it holds anything.
  ~WorkFolder();
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  bool has_earlier_work() const { return has_earlier_work_; }

  void put(const std::string& name, std::string_view bytes);
  // For std::string and std::vector.
  template <class Values>
  std::optional<Values> find(const std::string& name) const {
    Values values;
    const bool is_whole = read(name, [&](size_t bytes) {
      values.resize((bytes + sizeof(values[0]) - 1) / sizeof(values[0]));
      return static_cast<void*>(values.data());
    });
    return is_whole ? std::optional(std::move(values)) : std::nullopt;
  }
  template <class Values>
  Values get(const std::string& name) const {
    std::optional<Values> values = find<Values>(name);
    if (!values) throw SystemError(file_of(name).string() + " is missing or damaged");
    return std::move(*values);
  }
  // In order.
  std::vector<std::string> names(const std::string& start) const;
  void remove(const std::string& name);
  // Call it before removing what a later file stands in for, or a power cut could take both.
  void flush();

  // Calls `job`, and empties the folder if that succeeds, or is refused before it has done much.
  void hold_work_of(const std::function<void()>& job);
  // For going on. Empty if there is nothing to go on from.
  std::string advice() const;

 private:
  std::filesystem::path file_of(const std::string& name) const;
  bool read(const std::string& name, const std::function<void*(size_t bytes)>& make_room) const;
  void create(int64_t bytes);
  void check_shared();
  void clear();

  std::filesystem::path path_;
  Ranks* ranks_ = &Ranks::alone();
  std::map<std::string, std::string> held_;
  std::unique_ptr<OutputFile> claim_;
  bool has_earlier_work_ = false;
  Stopwatch since_flush_;
};

}  // namespace tileq
