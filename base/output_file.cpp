#include "base/output_file.h"

#include <cerrno>
#include <cstdio>
#include <set>

#include "base/error.h"
#include "base/os/os.h"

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

[[noreturn]] void refuse_writing(const fs::path& path, os::Fault fault) {
  throw SystemError(concat("cannot write ", os::to_utf8(path), ": ", os::describe(fault)));
}

// Of a path or a descriptor. None if there is no such file.
template <class File>
std::optional<FileStatus> find_status(const File& file) {
  FileStatus status;
  return os::status_of(file, status) == 0 ? std::optional(status) : std::nullopt;
}

bool is_open_as(const fs::path& path, int descriptor) {
  const auto named = find_status(path);
  const auto opened = find_status(descriptor);
  return named && opened && named->identity == opened->identity;
}

bool is_locked(const fs::path& path) {
  int descriptor = -1;
  if (os::open(path, os::Access::kProbeReading, descriptor) != 0) return false;
  const bool is_free = os::try_lock(descriptor, os::Lock::kShared);
  os::close(descriptor);
  return !is_free;
}

// Only the holder of a draft's lock may take its name away, so two runs never share one.
void remove_if_abandoned(const fs::path& draft) {
  if (os::link_target(draft)) os::remove(draft);
  int descriptor = -1;
  if (os::open(draft, os::Access::kProbeWriting, descriptor) != 0) return;
  if (os::try_lock(descriptor, os::Lock::kExclusive) && is_open_as(draft, descriptor))
    os::remove(draft);
  os::close(descriptor);
}

// The descriptor that the shell has already opened for this path, as for /dev/stdout or /dev/fd/3.
std::optional<int> stream_of(const fs::path& path) {
  if (const std::optional<int> named = os::descriptor_named(path)) return named;
  constexpr int kStandardOutput = 1;
  constexpr int kStandardError = 2;
  for (const int descriptor : {kStandardOutput, kStandardError}) {
    if (is_open_as(path, descriptor)) return descriptor;
  }
  return {};
}

bool is_stream(const fs::path& path) {
  const auto status = find_status(path);
  return stream_of(path) || (status && status->kind == FileStatus::Kind::kStream);
}

// Where the bytes belong: through a symbolic link, not over it.
fs::path destination(const fs::path& path) {
  if (path.empty()) fail("the name of the output file is empty");
  FileStatus status;
  const os::Fault fault = os::status_of(path, status);
  if (fault == ENAMETOOLONG) refuse_writing(path, fault);
  if (fault != 0) return path;
  if (!status.is_regular()) fail("cannot write ", os::to_utf8(path), ": not a regular file");
  if (stream_of(path) && status.size > 0) {
    fail("cannot write ", os::to_utf8(path), ": it is a stream that holds other output");
  }
  return os::real_path(path);
}

fs::path unless_input(const fs::path& path, std::span<const fs::path> inputs) {
  Inputs(inputs).refuse(path);
  Inputs(inputs).refuse(beside(path, kDraftEnding));
  return path;
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

uint64_t device_of_folder(const fs::path& path) {
  return find_status(folder_of(path)).value_or(FileStatus()).identity.first;
}

// At most `bytes` of it.
std::string shortened(const std::string& name, size_t bytes) {
  const auto is_within_character = [&] { return (name[bytes] & 0xC0) == 0x80; };
  while (os::names_are_unicode() && bytes > 0 && bytes < name.size() && is_within_character())
    --bytes;
  return name.substr(0, bytes);
}

}  // namespace

Inputs::Inputs(std::span<const fs::path> paths) {
  for (const fs::path& path : paths) {
    if (const auto status = find_status(path)) paths_[status->identity] = path;
  }
}

void Inputs::refuse(const fs::path& output) const {
  const auto status = find_status(output);
  if (!status) return;
  if (const auto found = paths_.find(status->identity); found != paths_.end()) {
    fail("the output ", os::to_utf8(output), " is the same file as the input ",
         os::to_utf8(found->second));
  }
}

fs::path beside(const fs::path& output, std::string_view ending, size_t shard) {
  const std::string tail = shard == 0 ? std::string(ending) : concat(ending, '-', shard + 1);
  const size_t longest_stem = 254 - tail.size();  // A name may have 255 bytes.
  const bool is_link =
      os::link_target(output) && find_status(output).value_or(FileStatus()).is_regular();
  const fs::path target = is_link ? os::real_path(output) : output;
  return target.parent_path() /
         os::from_utf8(shortened(os::to_utf8(target.filename()), longest_stem) + tail);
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
    fail("cannot write ", os::to_utf8(path_), ": a link puts it on another disk than ",
         os::to_utf8(output), "; name its real folder");
  }
  create_draft();
  if (const auto old = find_status(path_)) {
    constexpr uint32_t kOwnerWrites = 0200;
    permissions_ = old->permissions;
    os::set_permissions(descriptor_, old->permissions | kOwnerWrites);
  }
}

OutputFile::~OutputFile() {
  if (current_ == draft_) discard();
  if (descriptor_ >= 0) os::close(descriptor_);
}

void OutputFile::create_draft() {
  const auto lock = lock_drafts();
  remove_if_abandoned(draft_);
  const os::Fault fault = os::open(draft_, os::Access::kCreate, descriptor_);
  if (fault != 0 && fault != EEXIST) refuse_writing(path_, fault);
  if (fault == 0 && os::try_lock(descriptor_, os::Lock::kExclusive) &&
      is_open_as(draft_, descriptor_)) {
    drafts().paths.insert(current_ = draft_);
    // A run that has renamed its draft holds the lock under the other name.
    if (!is_locked(partial_)) return;
  }
  discard();
  fail("cannot write ", os::to_utf8(path_), ": another process is writing it");
}

// A network file system may report a failed write only on closing.
void OutputFile::rest() {
  if (descriptor_ >= 0) check(os::close(std::exchange(descriptor_, -1)));
}

int OutputFile::descriptor() {
  if (descriptor_ < 0) check(os::open(current_, os::Access::kUpdate, descriptor_));
  return descriptor_;
}

void OutputFile::reserve(int64_t bytes) {
  if (bytes > 0) check(os::reserve(descriptor(), bytes));
}

void OutputFile::write(int64_t offset, const void* data, int64_t bytes) {
  if (bytes > 0) check(os::write_at(descriptor(), offset, data, bytes));
}

void OutputFile::read(int64_t offset, void* data, int64_t bytes) {
  if (bytes > 0) check(os::read_at(descriptor(), offset, data, bytes));
}

void OutputFile::cut(int64_t bytes) { check(os::resize(descriptor(), bytes)); }

void OutputFile::flush() { check(os::flush(descriptor())); }

void OutputFile::move_to(const fs::path& path) {
  const auto lock = lock_drafts();
  // If someone has removed it, its name may now be that of another run's file.
  if (!is_open_as(current_, descriptor())) {
    drafts().paths.erase(current_);
    fail("cannot write ", os::to_utf8(path_), ": ", os::to_utf8(std::exchange(current_, {})),
         " was removed meanwhile");
  }
  check(os::rename_over(current_, path));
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
  if (permissions_) os::set_permissions(descriptor_, *permissions_);
  os::flush_names(folder_of(path_));  // Without this, a power cut could undo the rename.
  rest();
}

void OutputFile::check(os::Fault fault) {
  if (fault == 0) return;
  if (current_ == draft_) discard();
  refuse_writing(path_, fault);
}

void OutputFile::discard() {
  const auto lock = lock_drafts();
  if (!current_.empty()) os::remove(current_);
  drafts().paths.erase(std::exchange(current_, {}));
  if (descriptor_ >= 0) os::close(std::exchange(descriptor_, -1));
}

std::unique_lock<std::recursive_mutex> lock_drafts() { return std::unique_lock(drafts().mutex); }

void remove_drafts() {
  const auto lock = lock_drafts();
  for (const fs::path& path : drafts().paths) os::remove(path);
  drafts().paths.clear();
}

void flush_disk_of(const fs::path& folder) { os::flush_all(folder); }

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
  std::FILE* file = nullptr;
  if (const os::Fault fault = os::open_stream(path, stream_of(path), file); fault != 0)
    refuse_writing(path, fault);
  const bool is_whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  if (std::fclose(file) != 0 || !is_whole) refuse_writing(path, errno);
}

}  // namespace tileq
