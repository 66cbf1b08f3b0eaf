#include "base/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <set>

#include "base/error.h"

namespace tileq {

namespace fs = std::filesystem;

namespace {

struct Drafts {
  std::recursive_mutex mutex;
  std::set<fs::path> paths;
};

// Never destroyed, since it is needed while the process ends.
Drafts& drafts() {
  static auto* const all = new Drafts;
  return *all;
}

[[noreturn]] void refuse_writing(const fs::path& path, int error_number) {
  throw SystemError(concat("cannot write ", path.string(), ": ", std::strerror(error_number)));
}

bool is_open_as(const fs::path& path, int descriptor) {
  struct stat named {};
  struct stat opened {};
  return stat(path.c_str(), &named) == 0 && fstat(descriptor, &opened) == 0 &&
         named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

// A file system without locks refuses with another error, and then there is no guard.
bool try_lock(int descriptor, int kind) {
  return flock(descriptor, kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool is_locked(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return false;
  const bool is_free = try_lock(descriptor, LOCK_SH);
  close(descriptor);
  return !is_free;
}

// Only the holder of a draft's lock may take its name away, so two runs never share one.
void remove_if_abandoned(const fs::path& draft) {
  if (std::error_code ignored; fs::is_symlink(draft, ignored)) unlink(draft.c_str());
  const int descriptor = open(draft.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return;
  if (try_lock(descriptor, LOCK_EX) && is_open_as(draft, descriptor)) unlink(draft.c_str());
  close(descriptor);
}

// The descriptor that the shell has already opened for this path, as for /dev/stdout or /dev/fd/3.
std::optional<int> stream_of(const fs::path& path) {
  std::error_code ignored;
  if (fs::equivalent(path.parent_path(), "/dev/fd", ignored) && fs::exists(path, ignored)) {
    return std::stoi(path.filename());
  }
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    if (is_open_as(path, descriptor)) return descriptor;
  }
  return {};
}

bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return stream_of(path) || fs::is_other(path, ignored);
}

// Where the bytes belong: through a symbolic link, not over it.
fs::path destination(const fs::path& path) {
  if (path.empty()) fail("the name of the output file is empty");
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error == std::errc::filename_too_long) refuse_writing(path, ENAMETOOLONG);
  if (!fs::exists(status)) return path;
  if (!fs::is_regular_file(status)) fail("cannot write ", path.string(), ": not a regular file");
  if (stream_of(path) && fs::file_size(path) > 0) {
    fail("cannot write ", path.string(), ": it is a stream that holds other output");
  }
  return fs::canonical(path);
}

fs::path unless_input(const fs::path& path, std::span<const fs::path> inputs) {
  Inputs(inputs).refuse(path);
  Inputs(inputs).refuse(beside(path, kDraftEnding));
  return path;
}

dev_t device_of_folder(const fs::path& path) {
  struct stat folder {};
  stat((path.parent_path() / ".").c_str(), &folder);
  return folder.st_dev;
}

// Without this, a power cut could undo a rename. Not every file system can do it.
void flush_folder_of(const fs::path& path) {
  const int folder = open((path.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

}  // namespace

Inputs::Inputs(std::span<const fs::path> paths) {
  for (const fs::path& path : paths) {
    struct stat status {};
    if (stat(path.c_str(), &status) == 0) paths_[{status.st_dev, status.st_ino}] = path;
  }
}

void Inputs::refuse(const fs::path& output) const {
  struct stat status {};
  if (stat(output.c_str(), &status) != 0) return;
  if (const auto found = paths_.find({status.st_dev, status.st_ino}); found != paths_.end()) {
    fail("the output ", output.string(), " is the same file as the input ", found->second.string());
  }
}

fs::path beside(const fs::path& output, std::string_view ending, size_t shard) {
  const std::string tail = shard == 0 ? std::string(ending) : concat(ending, '-', shard + 1);
  const size_t longest_stem = 254 - tail.size();  // A name may have 255 bytes.
  std::error_code ignored;
  const bool is_link = fs::is_symlink(output, ignored) && fs::is_regular_file(output, ignored);
  const fs::path target = is_link ? fs::canonical(output) : output;
  return target.parent_path() / (target.filename().string().substr(0, longest_stem) + tail);
}

OutputFile::OutputFile(const fs::path& path, int64_t bytes, std::span<const fs::path> inputs)
    : OutputFile(unless_input(path, inputs), path, 0) {
  reserve(bytes);
}

OutputFile::OutputFile(const fs::path& path, const fs::path& output, size_t shard)
    : path_(destination(path)),
      partial_(beside(output, kPartialEnding, shard)),
      draft_(beside(output, kDraftEnding, shard)) {
  if (device_of_folder(path_) != device_of_folder(draft_)) {
    fail("cannot write ", path_.string(), ": a link puts it on another disk than ", output.string(),
         "; name its real folder");
  }
  create_draft();
  std::error_code ignored;
  if (fs::exists(path_, ignored)) {
    permissions_ = fs::status(path_, ignored).permissions();
    fs::permissions(draft_, *permissions_ | fs::perms::owner_write, ignored);
  }
}

OutputFile::~OutputFile() {
  if (current_ == draft_) discard();
  if (descriptor_ >= 0) close(descriptor_);
}

void OutputFile::create_draft() {
  const auto lock = lock_drafts();
  remove_if_abandoned(draft_);
  descriptor_ = open(draft_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0 && errno != EEXIST) refuse_writing(path_, errno);
  if (descriptor_ >= 0 && try_lock(descriptor_, LOCK_EX) && is_open_as(draft_, descriptor_)) {
    drafts().paths.insert(current_ = draft_);
    // A run that has renamed its draft holds the lock under the other name.
    if (!is_locked(partial_)) return;
  }
  discard();
  fail("cannot write ", path_.string(), ": another process is writing it");
}

// A network file system may report a failed write only on closing.
void OutputFile::rest() {
  if (descriptor_ >= 0 && close(std::exchange(descriptor_, -1)) != 0) check(errno);
}

int OutputFile::descriptor() {
  if (descriptor_ < 0) descriptor_ = open(current_.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor_ < 0) check(errno);
  return descriptor_;
}

void OutputFile::reserve(int64_t bytes) {
  if (bytes > 0) check(posix_fallocate(descriptor(), 0, bytes));
}

void OutputFile::write(int64_t offset, const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written =
        pwrite(descriptor(), static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (written < 0) check(errno);
    done += written;
  }
}

void OutputFile::read(int64_t offset, void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor(), static_cast<char*>(data) + done, bytes - done, offset + done);
    if (got <= 0) check(got < 0 ? errno : EIO);
    done += got;
  }
}

void OutputFile::cut(int64_t bytes) {
  if (ftruncate(descriptor(), bytes) != 0) check(errno);
}

void OutputFile::flush() {
  if (fsync(descriptor()) != 0) check(errno);
}

void OutputFile::move_to(const fs::path& path) {
  const auto lock = lock_drafts();
  // If someone has removed it, its name may now be that of another run's file.
  if (!is_open_as(current_, descriptor())) {
    drafts().paths.erase(current_);
    fail("cannot write ", path_.string(), ": ", std::exchange(current_, {}).string(),
         " was removed meanwhile");
  }
  if (std::rename(current_.c_str(), path.c_str()) != 0) check(errno);
  drafts().paths.erase(current_);
}

void OutputFile::keep() {
  move_to(partial_);
  current_ = partial_;
}

void OutputFile::commit() {
  flush();
  move_to(path_);
  current_.clear();
  if (permissions_) fchmod(descriptor_, static_cast<mode_t>(*permissions_));
  flush_folder_of(path_);
  rest();
}

void OutputFile::check(int error_number) {
  if (error_number == 0) return;
  if (current_ == draft_) discard();
  refuse_writing(path_, error_number);
}

void OutputFile::discard() {
  const auto lock = lock_drafts();
  if (!current_.empty()) unlink(current_.c_str());
  drafts().paths.erase(std::exchange(current_, {}));
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

std::unique_lock<std::recursive_mutex> lock_drafts() { return std::unique_lock(drafts().mutex); }

void remove_drafts() {
  const auto lock = lock_drafts();
  for (const fs::path& path : drafts().paths) unlink(path.c_str());
  drafts().paths.clear();
}

void flush_disk_of(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  syncfs(descriptor);
  close(descriptor);
}

void check_writable(const fs::path& path, std::span<const fs::path> inputs) {
  Inputs(inputs).refuse(path);
  if (!is_stream(path)) OutputFile(path, 0, inputs).discard();
}

void write_whole_file(const fs::path& path, std::string_view bytes,
                      std::span<const fs::path> inputs) {
  if (!is_stream(path)) {
    OutputFile file(path, std::ssize(bytes), inputs);
    file.write(0, bytes.data(), std::ssize(bytes));
    return file.commit();
  }
  // Opening a stream anew would not share its position.
  const std::optional<int> stream = stream_of(path);
  std::FILE* file = stream ? fdopen(dup(*stream), "w") : std::fopen(path.c_str(), "we");
  if (file == nullptr) refuse_writing(path, errno);
  const bool is_whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  if (std::fclose(file) != 0 || !is_whole) refuse_writing(path, errno);
}

}  // namespace tileq
