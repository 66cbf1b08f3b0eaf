// For Linux and macOS. The branches for macOS have never been compiled or run.
#include "base/os/os.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <mach/mach.h>
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <memory>
#include <vector>

#include "base/os/cgroup.h"

namespace tileq::os {
namespace {

namespace fs = std::filesystem;

Fault fault_of(int result) { return result == 0 ? 0 : errno; }

int64_t physical_memory() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

Fault map(size_t bytes, int protection, int flags, int descriptor, void*& address) {
  address = mmap(nullptr, bytes, protection, flags, descriptor, 0);
  return address == MAP_FAILED ? errno : 0;
}

// The system takes advice only from the start of a page.
void advise(void* address, size_t bytes, int advice) {
  const size_t into_page = reinterpret_cast<uintptr_t>(address) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(address) - into_page, bytes + into_page, advice);
}

FileStatus converted(const struct stat& file) {
#ifdef __APPLE__
  const timespec written = file.st_mtimespec;
  const timespec changed = file.st_ctimespec;
#else
  const timespec written = file.st_mtim;
  const timespec changed = file.st_ctim;
#endif
  return {.kind = S_ISREG(file.st_mode)   ? FileStatus::Kind::kRegular
                  : S_ISDIR(file.st_mode) ? FileStatus::Kind::kFolder
                                          : FileStatus::Kind::kStream,
          .identity = {file.st_dev, file.st_ino},
          .size = file.st_size,
          .permissions = file.st_mode & 07777U,
          .links = file.st_nlink,
          .owners = {file.st_uid, file.st_gid},
          .written = {written.tv_sec, written.tv_nsec},
          .changed = {changed.tv_sec, changed.tv_nsec}};
}

int flags_for(Access access) {
  switch (access) {
    case Access::kRead:
      return O_RDONLY;
    case Access::kUpdate:
      return O_RDWR;
    case Access::kCreate:
      return O_RDWR | O_CREAT | O_EXCL;
    case Access::kProbeReading:
      return O_RDONLY | O_NONBLOCK;
    case Access::kProbeWriting:
      return O_WRONLY | O_NONBLOCK;
  }
  return O_RDONLY;
}

void with_folder(const Path& folder, int (*call)(int descriptor)) {
  int descriptor = -1;
  if (open(folder, Access::kRead, descriptor) != 0) return;
  call(descriptor);
  close(descriptor);
}

}  // namespace

#ifdef __linux__

namespace {

// The number after that word, in bytes.
std::optional<int64_t> kibibytes_in(const char* path, std::string_view label) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> number) return number << 10;
  }
  return {};
}

}  // namespace

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return {};
}

// Linux refuses if it does not know AMX, or if a signal stack is too small for the tiles.
bool permit_amx() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

ArmFeatures arm_features() {
#ifdef __aarch64__
  return {.dots = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .i8mm = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0};
#else
  return {};
#endif
}

std::optional<int> cpu_limit() { return cpu_quota(); }

int64_t memory_limit() { return std::min(physical_memory(), memory_quota().value_or(INT64_MAX)); }

std::optional<int64_t> available_memory() { return kibibytes_in("/proc/meminfo", "MemAvailable:"); }

int64_t resident_memory() { return kibibytes_in("/proc/self/status", "RssAnon:").value_or(0); }

void populate(void* address, size_t bytes) {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which headers before Linux 5.14 lack.
  advise(address, bytes, kPopulateRead);
}

bool names_are_unicode() { return false; }

void flush_all(const Path& folder) { with_folder(folder, syncfs); }

Fault reserve(int descriptor, int64_t bytes) { return posix_fallocate(descriptor, 0, bytes); }

#else

#ifdef __APPLE__

std::string cpu_name() {
  std::array<char, 256> name{};
  size_t bytes = name.size() - 1;
  sysctlbyname("machdep.cpu.brand_string", name.data(), &bytes, nullptr, 0);
  return name.data();
}

ArmFeatures arm_features() {
  const auto has = [](const char* name) {
    int value = 0;
    size_t bytes = sizeof(value);
    return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 && value != 0;
  };
  return {.dots = has("hw.optional.arm.FEAT_DotProd"), .i8mm = has("hw.optional.arm.FEAT_I8MM")};
}

std::optional<int64_t> available_memory() {
  static const host_t kHost = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  if (host_statistics64(kHost, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count) !=
      KERN_SUCCESS) {
    return {};
  }
  return (int64_t{pages.free_count} + pages.inactive_count) * sysconf(_SC_PAGESIZE);
}

int64_t resident_memory() {
  task_vm_info_data_t task{};
  mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
  task_info(mach_task_self(), TASK_VM_INFO, reinterpret_cast<task_info_t>(&task), &count);
  return static_cast<int64_t>(task.phys_footprint);
}

#else

// POSIX itself has no way to ask these.
std::string cpu_name() { return {}; }
ArmFeatures arm_features() { return {}; }
std::optional<int64_t> available_memory() { return {}; }
int64_t resident_memory() { return 0; }

#endif

bool permit_amx() { return false; }

std::optional<int> cpu_limit() { return {}; }

int64_t memory_limit() { return physical_memory(); }

void populate(void* address, size_t bytes) { advise(address, bytes, MADV_WILLNEED); }

bool names_are_unicode() { return true; }

void flush_all(const Path& /*folder*/) { sync(); }

Fault reserve(int descriptor, int64_t bytes) {
  FileStatus status;
  if (const Fault fault = status_of(descriptor, status); fault != 0) return fault;
  if (status.size >= bytes) return 0;
#ifdef F_PREALLOCATE
  fstore_t space{F_ALLOCATEALL, F_PEOFPOSMODE, 0, bytes - status.size, 0};
  if (fcntl(descriptor, F_PREALLOCATE, &space) != 0 && errno == ENOSPC) return ENOSPC;
#endif
  return resize(descriptor, bytes);
}

#endif

std::string describe(Fault fault) { return std::strerror(fault); }

void at_thread_exit(void (*destroy)(void*), void* object) {
  thread_local std::vector<std::unique_ptr<void, void (*)(void*)>> objects;
  objects.emplace_back(object, destroy);
}

Fault allocate_pages(size_t bytes, void*& address) {
  const Fault fault = map(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, address);
#ifdef MADV_HUGEPAGE
  if (fault == 0) madvise(address, bytes, MADV_HUGEPAGE);
#endif
  return fault;
}

void free_pages(void* address, size_t bytes) { munmap(address, bytes); }

Fault map_file(int descriptor, size_t bytes, void*& address) {
  return map(bytes, PROT_READ, MAP_SHARED, descriptor, address);
}

void unmap_file(void* address, size_t bytes) { munmap(address, bytes); }

void release(void* address, size_t bytes) { advise(address, bytes, MADV_DONTNEED); }

Path from_utf8(std::string_view text) { return text; }

std::string to_utf8(const Path& path) { return path.native(); }

Fault status_of(const Path& path, FileStatus& status) {
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) return errno;
  status = converted(file);
  return 0;
}

std::optional<Path> link_target(const Path& path) {
  std::error_code error;
  Path target = fs::read_symlink(path, error);
  if (error) return {};
  return target;
}

Path real_path(const Path& path) { return fs::canonical(path); }

Fault rename_over(const Path& from, const Path& to) {
  return fault_of(std::rename(from.c_str(), to.c_str()));
}

void remove(const Path& path) { unlink(path.c_str()); }

void flush_names(const Path& folder) { with_folder(folder, fsync); }

Fault open(const Path& path, Access access, int& descriptor) {
  descriptor = ::open(path.c_str(), flags_for(access) | O_CLOEXEC, 0666);
  return descriptor < 0 ? errno : 0;
}

Fault close(int descriptor) { return fault_of(::close(descriptor)); }

std::optional<int> duplicate_if_plenty(int descriptor) {
  const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (own < 0) return {};
  if (own <= sysconf(_SC_OPEN_MAX) / 4) return own;
  close(own);
  return {};
}

Fault status_of(int descriptor, FileStatus& status) {
  struct stat file {};
  if (fstat(descriptor, &file) != 0) return errno;
  status = converted(file);
  return 0;
}

void set_permissions(int descriptor, uint32_t permissions) {
  fchmod(descriptor, static_cast<mode_t>(permissions));
}

bool try_lock(int descriptor, Lock lock) {
  const int kind = lock == Lock::kShared ? LOCK_SH : LOCK_EX;
  return flock(descriptor, kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

// macOS refuses a count that does not fit an int.
constexpr int64_t kMostAtOnce = 1 << 30;

Fault read_at(int descriptor, int64_t offset, void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got = pread(descriptor, static_cast<char*>(data) + done,
                              std::min(bytes - done, kMostAtOnce), offset + done);
    if (got <= 0) return got < 0 ? errno : EIO;
    done += got;
  }
  return 0;
}

Fault write_at(int descriptor, int64_t offset, const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t written = pwrite(descriptor, static_cast<const char*>(data) + done,
                                   std::min(bytes - done, kMostAtOnce), offset + done);
    if (written < 0) return errno;
    done += written;
  }
  return 0;
}

Fault resize(int descriptor, int64_t bytes) { return fault_of(ftruncate(descriptor, bytes)); }

Fault flush(int descriptor) {
#ifdef F_FULLFSYNC  // macOS's fsync leaves the bytes in the drive's cache.
  if (fcntl(descriptor, F_FULLFSYNC) == 0) return 0;
#endif
  return fault_of(fsync(descriptor));
}

std::optional<int> descriptor_named(const Path& path) {
  std::error_code ignored;
  if (!fs::equivalent(path.parent_path(), "/dev/fd", ignored) || !fs::exists(path, ignored))
    return {};
  return std::stoi(path.filename());
}

Fault open_stream(const Path& path, std::optional<int> descriptor, std::FILE*& stream) {
  stream = descriptor ? fdopen(dup(*descriptor), "w") : std::fopen(path.c_str(), "we");
  return stream == nullptr ? errno : 0;
}

}  // namespace tileq::os
