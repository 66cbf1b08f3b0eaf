#include "base/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>

#include "base/error.h"

namespace tileq {

namespace fs = std::filesystem;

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

OutputFile::OutputFile(const fs::path& path, int64_t bytes, std::span<const fs::path> inputs)
    : path_(path) {
  if (path.empty()) fail("the name of the output file is empty");
  Inputs(inputs).refuse(path);
  std::error_code ignored;
  if (fs::exists(path, ignored)) {
    if (!fs::is_regular_file(path)) fail("cannot write ", path.string(), ": not a regular file");
    path_ = fs::canonical(path);  // Write through a symbolic link, not over it.
  }
  std::random_device random;
  const fs::path fresh = path_.parent_path() / concat("tileq-", random(), random(), ".partial");
  descriptor_ = open(fresh.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) check(errno);
  temporary_ = fresh;
  if (fs::exists(path_, ignored)) {
    permissions_ = fs::status(path_, ignored).permissions();
    fs::permissions(temporary_, *permissions_ | fs::perms::owner_write, ignored);
  }
  if (bytes > 0) check(posix_fallocate(descriptor_, 0, bytes));
}

OutputFile::~OutputFile() {
  if (!kept_) discard();
  if (descriptor_ >= 0) close(descriptor_);
}

// A network file system may report a failed write only on closing.
void OutputFile::rest() {
  if (descriptor_ >= 0 && close(std::exchange(descriptor_, -1)) != 0) check(errno);
}

int OutputFile::descriptor() {
  if (descriptor_ < 0) descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CLOEXEC);
  if (descriptor_ < 0) check(errno);
  return descriptor_;
}

void OutputFile::write(int64_t offset, const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written =
        pwrite(descriptor(), static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (written < 0) check(errno);
    done += written;
  }
}

void OutputFile::cut(int64_t bytes) {
  if (ftruncate(descriptor(), bytes) != 0) check(errno);
}

void OutputFile::keep_as(const fs::path& path) {
  if (const int other = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC); other >= 0) {
    const bool in_use = flock(other, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(other);
    if (in_use) fail("cannot write ", path_.string(), ": another process is writing it");
  }
  flock(descriptor(), LOCK_EX);
  if (std::rename(temporary_.c_str(), path.c_str()) != 0) {
    if (errno != EXDEV) check(errno);
    fail("cannot write ", path_.string(), ": a link puts it on another disk than ", path.string(),
         "; name its real folder");
  }
  temporary_ = path;
  kept_ = true;
}

void OutputFile::flush() {
  if (fsync(descriptor()) != 0) check(errno);
}

void OutputFile::commit() {
  flush();
  std::error_code ignored;
  if (permissions_) fs::permissions(temporary_, *permissions_, ignored);
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) check(errno);
  temporary_.clear();
  rest();
}

void OutputFile::check(int error_number) {
  if (error_number == 0) return;
  if (!kept_) discard();
  fail("cannot write ", path_.string(), ": ", std::strerror(error_number));
}

void OutputFile::discard() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
  temporary_.clear();
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

void check_writable(const fs::path& path, std::span<const fs::path> inputs) {
  const OutputFile trial(path, 0, inputs);
}

void write_whole_file(const fs::path& path, std::string_view bytes,
                      std::span<const fs::path> inputs) {
  OutputFile file(path, std::ssize(bytes), inputs);
  file.write(0, bytes.data(), std::ssize(bytes));
  file.commit();
}

}  // namespace tileq
