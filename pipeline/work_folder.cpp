#include "pipeline/work_folder.h"

#include <cstring>
#include <fstream>
#include <random>

#include "ggml/checksums.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

// No other files in the folder are ever removed.
constexpr std::string_view kWorkFileEnding = ".tileq";

uint64_t checksum_of_bytes(const void* bytes, size_t count) {
  Hasher hasher;
  hasher.add(bytes, count);
  return hasher.hash();
}

// Empty if it cannot be listed. Another rank may remove files meanwhile.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  return {fs::directory_iterator(folder, ignored), {}};
}

int64_t bytes_in(const fs::path& folder) {
  int64_t total = 0;
  for (const fs::path& file : entries_of(folder)) {
    std::error_code error;
    const auto bytes = static_cast<int64_t>(fs::file_size(file, error));
    if (!error) total += bytes;
  }
  return total;
}

// Nobody would look for them there.
void remove_old_work(const fs::path& cache) {
  constexpr std::chrono::days kLongestWait{14};
  for (const fs::path& folder : entries_of(cache)) {
    std::error_code error;
    const auto changed = fs::last_write_time(folder, error);
    if (error || folder.extension() != kWorkEnding ||
        fs::file_time_type::clock::now() - changed < kLongestWait)
      continue;
    try {
      const OutputFile claim(folder / "lock", 0);
      for (const fs::path& file : entries_of(folder)) {
        if (file.extension() == kWorkFileEnding) fs::remove(file, error);
      }
    } catch (const Error&) {
      continue;  // A job is still using it.
    }
    fs::remove(folder, error);
  }
}

}  // namespace

fs::path cache_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache != '\0') return fs::path(cache) / "tileq";
  const char* home = std::getenv("HOME");
  return fs::path(home != nullptr ? home : ".") / ".cache/tileq";
}

void check_room(const fs::path& path, int64_t bytes) {
  std::error_code error;
  fs::path existing = fs::absolute(path, error);
  while (!fs::exists(existing, error) && existing.has_relative_path())
    existing = existing.parent_path();
  const fs::space_info space = fs::space(existing, error);
  // Some network file systems give zeros for all.
  if (error || space.capacity == 0 || std::cmp_less_equal(bytes, space.available)) return;
  throw SystemError(concat("the job needs ", size_text(bytes), " on the disk of ", path.string(),
                           ", which has ", size_text(static_cast<int64_t>(space.available)),
                           " free"));
}

WorkFolder::WorkFolder(fs::path path, int64_t bytes, Ranks& ranks)
    : path_(std::move(path)), ranks_(&ranks) {
  if (ranks.is_first()) create(bytes);
  if (ranks.count() > 1) check_shared();
}

WorkFolder::~WorkFolder() {
  if (!claim_) return;
  claim_.reset();
  std::error_code ignored;
  fs::remove(path_, ignored);
}

void WorkFolder::create(int64_t bytes) {
  check_room(path_, bytes - bytes_in(path_));
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) throw SystemError(concat("cannot write ", path_.string(), ": ", error.message()));
  claim_ = std::make_unique<OutputFile>(path_ / "lock", 0);
  has_earlier_work_ = !names("").empty();
  if (path_.parent_path() == cache_folder()) remove_old_work(cache_folder());
}

void WorkFolder::check_shared() {
  const std::string name = ranks_->from_first(concat("hello-", std::random_device()()));
  if (ranks_->is_first()) put(name, "");
  ranks_->barrier();
  const bool is_shared = ranks_->least(find<std::string>(name) ? 1 : 0) == 1;
  if (ranks_->is_first()) remove(name);
  if (!is_shared)
    fail(path_.string(),
         " is not the same folder for all ranks; name a shared one with --work-dir");
}

fs::path WorkFolder::file_of(const std::string& name) const {
  return path_ / concat(name, kWorkFileEnding);
}

void WorkFolder::put(const std::string& name, std::string_view bytes) {
  if (path_.empty()) {
    held_[name] = bytes;
    return;
  }
  // Not an OutputFile, which would wait for the disk each time.
  const fs::path draft = file_of(concat('.', ranks_->index()));
  const uint64_t checksum = checksum_of_bytes(bytes.data(), bytes.size());
  std::ofstream file(draft, std::ios::binary);
  file << bytes << bytes_of(std::span(&checksum, 1));
  file.close();
  if (!file || std::rename(draft.c_str(), file_of(name).c_str()) != 0)
    throw SystemError(concat("cannot write in ", path_.string(), ": ", std::strerror(errno)));
}

bool WorkFolder::read(const std::string& name,
                      const std::function<void*(size_t bytes)>& make_room) const {
  if (path_.empty()) {
    const auto found = held_.find(name);
    if (found == held_.end()) return false;
    const std::string& bytes = found->second;
    std::ranges::copy(bytes, static_cast<char*>(make_room(bytes.size())));
    return true;
  }
  std::ifstream file(file_of(name), std::ios::binary | std::ios::ate);
  if (!file && ranks_->count() > 1) {
    entries_of(path_);  // NFS remembers that a name was missing, until its folder is opened.
    file.open(file_of(name), std::ios::binary | std::ios::ate);
  }
  uint64_t checksum = 0;
  const int64_t count = int64_t{file.tellg()} - int64_t{sizeof(checksum)};
  if (count < 0) return false;
  void* bytes = make_room(count);
  file.seekg(0).read(static_cast<char*>(bytes), count);
  file.read(reinterpret_cast<char*>(&checksum), sizeof(checksum));
  return file && checksum == checksum_of_bytes(bytes, count);
}

std::vector<std::string> WorkFolder::names(const std::string& start) const {
  std::vector<std::string> all;
  all.reserve(held_.size());
  for (const auto& entry : held_) all.push_back(entry.first);
  for (const fs::path& file : entries_of(path_)) {
    if (file.extension() == kWorkFileEnding) all.push_back(file.stem());
  }
  std::erase_if(all, [&](const std::string& name) { return !name.starts_with(start); });
  std::ranges::sort(all);
  return all;
}

void WorkFolder::remove(const std::string& name) {
  held_.erase(name);
  if (std::error_code ignored; !path_.empty()) fs::remove(file_of(name), ignored);
}

void WorkFolder::flush() {
  // Files that are removed before this never need to reach the disk, which keeps short jobs quick.
  constexpr double kLeastSeconds = 300;
  if (path_.empty() || since_flush_.seconds() < kLeastSeconds) return;
  flush_disk_of(path_);
  since_flush_ = {};
}

void WorkFolder::clear() {
  if (!ranks_->is_first()) return;
  for (const std::string& name : names("")) remove(name);
}

void WorkFolder::hold_work_of(const std::function<void()>& job) {
  constexpr double kSecondsWorthKeeping = 60;
  const Stopwatch watch;
  try {
    job();
  } catch (const SystemError&) {
    throw;
  } catch (const Error&) {
    if (!has_earlier_work_ && ranks_->count() == 1 && watch.seconds() < kSecondsWorthKeeping)
      clear();
    throw;
  }
  ranks_->barrier();
  clear();
}

std::string WorkFolder::advice() const {
  return path_.empty() || names("").empty() ? "" : "--resume goes on from " + path_.string();
}

}  // namespace tileq
