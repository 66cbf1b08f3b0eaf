#include "base/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>

#include "base/error.h"

namespace tileq {

namespace fs = std::filesystem;

OutputFile::OutputFile(const fs::path& path, int64_t bytes, std::span<const fs::path> inputs)
    : path_(path) {
  if (path.empty()) fail("the name of the output file is empty");
  std::error_code ignored;
  for (const fs::path& input : inputs) {
    if (fs::equivalent(path, input, ignored)) {
      fail("the output ", path.string(), " is the same file as the input ", input.string());
    }
  }
  if (fs::exists(path, ignored)) {
    if (!fs::is_regular_file(path)) fail("cannot write ", path.string(), ": not a regular file");
    path_ = fs::canonical(path);  // Write through a symbolic link, not over it.
  }
  temporary_ = path_.parent_path() / concat("tileq-", std::random_device{}(), ".partial");
  descriptor_ = open(temporary_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) check(errno);
  if (fs::exists(path_, ignored)) {
    fs::permissions(temporary_, fs::status(path_, ignored).permissions(), ignored);
  }
  if (bytes > 0) check(posix_fallocate(descriptor_, 0, bytes));
}

OutputFile::~OutputFile() { discard(); }

void OutputFile::write(int64_t offset, const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written =
        pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (written < 0) check(errno);
    done += written;
  }
}

void OutputFile::commit() {
  if (fsync(descriptor_) != 0 || std::rename(temporary_.c_str(), path_.c_str()) != 0) check(errno);
  close(descriptor_);
  descriptor_ = -1;
}

void OutputFile::check(int error_number) {
  if (error_number == 0) return;
  discard();
  fail("cannot write ", path_.string(), ": ", std::strerror(error_number));
}

void OutputFile::discard() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(temporary_.c_str());
  descriptor_ = -1;
}

}  // namespace tileq
