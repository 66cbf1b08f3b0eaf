// For Windows 10 and later. It has run only under Wine.
#include "base/os/os.h"

#include <fcntl.h>
#include <io.h>
#include <windows.h>
// It needs the one above.
#include <psapi.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>
#include <vector>

#include "base/error.h"

namespace tileq::os {
namespace {

// OpenMP's idle threads, and the callback at a thread's end, run this module's code. So it must
// stay loaded, whatever FreeLibrary is told.
[[gnu::constructor]] void stay_loaded() {
  static const wchar_t kWithinModule = 0;
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     &kWithinModule, &module);
}

// Negative for a code that has no errno.
Fault last_fault() {
  switch (const DWORD code = GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
      return ENOENT;
    case ERROR_FILE_EXISTS:
    case ERROR_ALREADY_EXISTS:
      return EEXIST;
    case ERROR_ACCESS_DENIED:
      return EACCES;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
      return ENOSPC;
    case ERROR_FILENAME_EXCED_RANGE:
      return ENAMETOOLONG;
    case ERROR_HANDLE_EOF:
    case ERROR_SUCCESS:
      return EIO;
    default:
      return -static_cast<Fault>(code & INT32_MAX);
  }
}

Fault fault_of(BOOL succeeded) { return succeeded != FALSE ? 0 : last_fault(); }

std::string narrowed(std::wstring_view wide) {
  std::string text(3 * wide.size(), '\0');
  text.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(wide.size()),
                                  text.data(), static_cast<int>(text.size()), nullptr, nullptr));
  return text;
}

// From a call that fills a buffer, or says how large it has to be. Empty if it fails.
template <class Call>
std::wstring text_from(const Call& call) {
  for (std::wstring text(MAX_PATH, L'\0');;) {
    const DWORD length = call(text.data(), static_cast<DWORD>(text.size()));
    const bool has_fitted = length < text.size();
    text.resize(length);
    if (has_fitted) return text;
  }
}

constexpr std::wstring_view kDevice = LR"(\\.\)";
constexpr std::wstring_view kVerbatim = LR"(\\?\)";
constexpr std::wstring_view kVerbatimShare = LR"(\\?\UNC\)";

// Absolute, and in the form that may exceed 260 characters.
std::wstring full_name(const Path& path) {
  std::wstring name = text_from([&](wchar_t* text, DWORD size) {
    return GetFullPathNameW(path.c_str(), size, text, nullptr);
  });
  if (name.empty() || name.starts_with(kVerbatim) || name.starts_with(kDevice)) return name;
  return name.starts_with(LR"(\\)") ? name.replace(0, 2, kVerbatimShare)
                                    : name.insert(0, kVerbatim);
}

struct CloseIt {
  void operator()(HANDLE handle) const {
    const DWORD earlier = GetLastError();
    CloseHandle(handle);
    SetLastError(earlier);
  }
};
using Handle = std::unique_ptr<void, CloseIt>;

// As on POSIX, others may meanwhile read, write, rename or remove it. Null if it fails.
Handle open_name(const std::wstring& name, DWORD access, DWORD flags,
                 DWORD disposition = OPEN_EXISTING) {
  HANDLE handle =
      CreateFileW(name.c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                  nullptr, disposition, flags, nullptr);
  return Handle(handle == INVALID_HANDLE_VALUE ? nullptr : handle);
}

constexpr DWORD kFolderToo = FILE_FLAG_BACKUP_SEMANTICS;
constexpr DWORD kLinkItself = FILE_FLAG_OPEN_REPARSE_POINT;

HANDLE handle_of(int descriptor) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the C library returns it.
  return reinterpret_cast<HANDLE>(_get_osfhandle(descriptor));
}

Fault give_descriptor(Handle handle, int& descriptor) {
  descriptor = -1;
  if (!handle) return last_fault();
  HANDLE given = handle.release();
  descriptor = _open_osfhandle(reinterpret_cast<intptr_t>(given), _O_BINARY | _O_NOINHERIT);
  if (descriptor >= 0) return 0;
  CloseHandle(given);
  return EMFILE;
}

Handle duplicate(int descriptor) {
  HANDLE own = nullptr;
  DuplicateHandle(GetCurrentProcess(), handle_of(descriptor), GetCurrentProcess(), &own, 0, FALSE,
                  DUPLICATE_SAME_ACCESS);
  return Handle(own);
}

std::wstring final_name(HANDLE file) {
  return text_from(
      [&](wchar_t* text, DWORD size) { return GetFinalPathNameByHandleW(file, text, size, 0); });
}

uint64_t joined(DWORD high, DWORD low) { return uint64_t{high} << 32 | low; }

// Streams have no numbers here, so no two count as the same.
FileStatus status_of_stream() {
  static std::atomic<uint64_t> count = 0;
  return {.identity = {UINT64_MAX, ++count}, .owners = {}};
}

Fault status_of_handle(HANDLE handle, FileStatus& status) {
  if (const DWORD type = GetFileType(handle); type == FILE_TYPE_CHAR || type == FILE_TYPE_PIPE) {
    status = status_of_stream();
    return 0;
  }
  BY_HANDLE_FILE_INFORMATION file{};
  if (GetFileInformationByHandle(handle, &file) == FALSE) return last_fault();
  uint64_t number = joined(file.nFileIndexHigh, file.nFileIndexLow);
  // Some file systems have no number to give.
  if (number == 0 || number == UINT64_MAX) number = std::hash<std::wstring>()(final_name(handle));
  const auto has = [&](DWORD attribute) { return (file.dwFileAttributes & attribute) != 0; };
  // The time of the last change is left out, since a virus scanner's marks would count as one.
  status = {.kind = has(FILE_ATTRIBUTE_DIRECTORY) ? FileStatus::Kind::kFolder
                                                  : FileStatus::Kind::kRegular,
            .identity = {file.dwVolumeSerialNumber, number},
            .size = static_cast<int64_t>(joined(file.nFileSizeHigh, file.nFileSizeLow)),
            .permissions = has(FILE_ATTRIBUTE_READONLY) ? 0444U : 0666U,
            .links = file.nNumberOfLinks,
            .owners = {},
            .written = {file.ftLastWriteTime.dwHighDateTime, file.ftLastWriteTime.dwLowDateTime}};
  return 0;
}

// One step, even if the old file is open. It needs NTFS, and Windows 10 of 2018.
bool rename_as_posix(const std::wstring& from, const std::wstring& to) {
  // These are newer than MinGW's headers.
  constexpr int kFileRenameInfoEx = 22;
  constexpr DWORD kReplaceOpenOrReadOnly = 0x1 | 0x2 | 0x40;
  const Handle file = open_name(from, DELETE, kLinkItself);
  if (!file) return false;
  const size_t name_bytes = to.size() * sizeof(wchar_t);
  std::vector<char> request(sizeof(FILE_RENAME_INFO) + name_bytes);
  const auto put = [&](size_t offset, const void* data, size_t bytes) {
    std::memcpy(&request[offset], data, bytes);
  };
  const auto length = static_cast<DWORD>(name_bytes);
  put(0, &kReplaceOpenOrReadOnly, sizeof(DWORD));
  put(offsetof(FILE_RENAME_INFO, FileNameLength), &length, sizeof(length));
  put(offsetof(FILE_RENAME_INFO, FileName), to.data(), name_bytes);
  return SetFileInformationByHandle(file.get(),
                                    static_cast<FILE_INFO_BY_HANDLE_CLASS>(kFileRenameInfoEx),
                                    request.data(), static_cast<DWORD>(request.size())) != FALSE;
}

Fault move_name(const std::wstring& from, const std::wstring& to, DWORD flags = 0) {
  return fault_of(MoveFileExW(from.c_str(), to.c_str(), flags));
}

// Its name stays taken until the last holder lets go. Unlike DeleteFileW, it takes a mapped file.
void remove_when_closed(const std::wstring& name) {
  const auto try_it = [&] {
    return open_name(name, DELETE, FILE_FLAG_DELETE_ON_CLOSE | kLinkItself) != nullptr;
  };
  if (!try_it() && SetFileAttributesW(name.c_str(), FILE_ATTRIBUTE_NORMAL) != FALSE) try_it();
}

// A file that is open cannot be replaced there, but it can be moved aside.
Fault rename_in_two_steps(const std::wstring& from, const std::wstring& to) {
  static std::atomic<uint64_t> count = 0;
  const std::wstring aside =
      Path(to)
          .replace_filename(
              concat(GetCurrentProcessId(), '-', GetTickCount64(), '-', ++count, ".tileq-replaced"))
          .native();
  if (const Fault fault = move_name(to, aside); fault != 0) return fault;
  if (const Fault fault = move_name(from, to); fault != 0) {
    move_name(aside, to);
    return fault;
  }
  remove_when_closed(aside);
  return 0;
}

void flush_name(const Path& path) {
  if (const Handle file = open_name(full_name(path), GENERIC_WRITE, kFolderToo))
    FlushFileBuffers(file.get());
}

OVERLAPPED position(int64_t offset) {
  OVERLAPPED result{};
  result.Offset = static_cast<DWORD>(offset);
  result.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return result;
}

// `call` is ReadFile or WriteFile, whose counts have 32 bits.
template <class Call, class Byte>
Fault transfer(Call call, int descriptor, int64_t offset, Byte* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    OVERLAPPED at = position(offset + done);
    auto count = static_cast<DWORD>(std::min<int64_t>(bytes - done, 1 << 30));
    if (call(handle_of(descriptor), data + done, count, &count, &at) == FALSE) return last_fault();
    if (count == 0) return EIO;
    done += count;
  }
  return 0;
}

MEMORYSTATUSEX memory_status() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof(status);
  GlobalMemoryStatusEx(&status);
  return status;
}

// Of the job object that this process is in, if any.
template <class Information>
Information job_information(JOBOBJECTINFOCLASS kind) {
  Information result{};
  if (QueryInformationJobObject(nullptr, kind, &result, sizeof(result), nullptr) == FALSE)
    return {};
  return result;
}

using ThreadObjects = std::vector<std::unique_ptr<void, void (*)(void*)>>;

void WINAPI destroy_thread_objects(void* objects) { delete static_cast<ThreadObjects*>(objects); }

}  // namespace

std::string describe(Fault fault) {
  if (fault >= 0) return std::strerror(fault);
  std::array<wchar_t, 512> text{};
  const DWORD length =
      FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS, nullptr, -fault, 0,
                     text.data(), static_cast<DWORD>(text.size()), nullptr);
  std::string sentence = narrowed({text.data(), length});
  sentence.erase(sentence.find_last_not_of(". \r\n") + 1);
  return concat(sentence, sentence.empty() ? "" : " ", "(Windows error ", -fault, ")");
}

std::string cpu_name() {
  std::array<wchar_t, 256> name{};
  DWORD bytes = sizeof(name);
  if (RegGetValueW(HKEY_LOCAL_MACHINE, LR"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)",
                   L"ProcessorNameString", RRF_RT_REG_SZ, nullptr, name.data(),
                   &bytes) != ERROR_SUCCESS) {
    return {};
  }
  const std::string text = narrowed(name.data());
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

// Only the versions of Windows that can save the tiles have this call.
bool permit_amx() {
  constexpr DWORD64 kTileConfigAndData = DWORD64{3} << 17;
  const FARPROC found =
      GetProcAddress(GetModuleHandleW(L"kernel32.dll"), "EnableProcessOptionalXStateFeatures");
  if (found == nullptr) return false;
  BOOL(WINAPI * enable)(DWORD64) = nullptr;
  std::memcpy(static_cast<void*>(&enable), static_cast<const void*>(&found), sizeof(enable));
  return (GetEnabledXStateFeatures() & kTileConfigAndData) == kTileConfigAndData &&
         enable(kTileConfigAndData) != FALSE;
}

ArmFeatures arm_features() {
  constexpr DWORD kDots = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
  return {.dots = IsProcessorFeaturePresent(kDots) != FALSE};
}

std::optional<int> cpu_limit() {
  const auto rate =
      job_information<JOBOBJECT_CPU_RATE_CONTROL_INFORMATION>(JobObjectCpuRateControlInformation);
  constexpr DWORD kCapped =
      JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
  if ((rate.ControlFlags & kCapped) != kCapped) return {};
  constexpr DWORD kWholeMachine = 10000;
  const DWORD cpus = rate.CpuRate * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) / kWholeMachine;
  return std::max(1, static_cast<int>(cpus));
}

int64_t memory_limit() {
  const auto job =
      job_information<JOBOBJECT_EXTENDED_LIMIT_INFORMATION>(JobObjectExtendedLimitInformation);
  const DWORD limited = job.BasicLimitInformation.LimitFlags;
  uint64_t least = memory_status().ullTotalPhys;
  if ((limited & JOB_OBJECT_LIMIT_JOB_MEMORY) != 0) least = std::min(least, job.JobMemoryLimit);
  if ((limited & JOB_OBJECT_LIMIT_PROCESS_MEMORY) != 0)
    least = std::min(least, job.ProcessMemoryLimit);
  return static_cast<int64_t>(least);
}

std::optional<int64_t> available_memory() {
  return static_cast<int64_t>(memory_status().ullAvailPhys);
}

int64_t resident_memory() {
  PROCESS_MEMORY_COUNTERS counters{};
  K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof(counters));
  // The first counts mapped files too, and the second counts pages that were never touched.
  return static_cast<int64_t>(std::min(counters.WorkingSetSize, counters.PagefileUsage));
}

void at_thread_exit(void (*destroy)(void*), void* object) {
  static const DWORD kSlot = FlsAlloc(destroy_thread_objects);
  auto* objects = static_cast<ThreadObjects*>(FlsGetValue(kSlot));
  if (objects == nullptr) {
    objects = new ThreadObjects;
    FlsSetValue(kSlot, objects);
  }
  objects->emplace_back(object, destroy);
}

// Large pages would need a privilege that accounts lack by default.
Fault allocate_pages(size_t bytes, void*& address) {
  address = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  return address == nullptr ? ENOMEM : 0;
}

void free_pages(void* address, size_t /*bytes*/) { VirtualFree(address, 0, MEM_RELEASE); }

Fault map_file(int descriptor, size_t bytes, void*& address) {
  const Handle mapping(
      CreateFileMappingW(handle_of(descriptor), nullptr, PAGE_READONLY, 0, 0, nullptr));
  address = mapping ? MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, bytes) : nullptr;
  return address == nullptr ? last_fault() : 0;
}

void unmap_file(void* address, size_t /*bytes*/) { UnmapViewOfFile(address); }

void populate(void* address, size_t bytes) {
  WIN32_MEMORY_RANGE_ENTRY range{address, bytes};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

// Unlocking pages that are not locked takes them out of the working set.
void release(void* address, size_t bytes) { VirtualUnlock(address, bytes); }

Path from_utf8(std::string_view text) {
  if (text.empty()) return {};
  std::wstring wide(text.size(), L'\0');
  const auto size = static_cast<int>(text.size());
  wide.resize(
      MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, &text.front(), size, wide.data(), size));
  if (wide.empty()) fail("the path is not UTF-8");
  return wide;
}

std::string to_utf8(const Path& path) { return narrowed(path.native()); }

bool names_are_unicode() { return true; }

Fault status_of(const Path& path, FileStatus& status) {
  const std::wstring name = full_name(path);
  // Opening a pipe would use up its connection. A drive's letter may follow that prefix too.
  if (name.starts_with(kDevice) && name.find(L':') == std::wstring::npos) {
    status = status_of_stream();
    return 0;
  }
  const Handle file = open_name(name, FILE_READ_ATTRIBUTES, kFolderToo);
  return file ? status_of_handle(file.get(), status) : last_fault();
}

// Windows readily says where a link leads only if something is there.
std::optional<Path> link_target(const Path& path) {
  const std::wstring name = full_name(path);
  if (name.starts_with(kDevice)) return {};
  const Handle link = open_name(name, FILE_READ_ATTRIBUTES, kFolderToo | kLinkItself);
  FILE_ATTRIBUTE_TAG_INFO tag{};
  if (link) GetFileInformationByHandleEx(link.get(), FileAttributeTagInfo, &tag, sizeof(tag));
  if (tag.ReparseTag != IO_REPARSE_TAG_SYMLINK) return {};
  const Handle target = open_name(name, FILE_READ_ATTRIBUTES, kFolderToo);
  return target ? real_path(path) : Path(L"a file");
}

Path real_path(const Path& path) {
  const Handle file = open_name(full_name(path), FILE_READ_ATTRIBUTES, kFolderToo);
  if (!file) {
    const Fault fault = last_fault();
    fail("cannot find ", to_utf8(path), ": ", describe(fault));
  }
  std::wstring name = final_name(file.get());
  if (name.empty()) name = full_name(path);  // A RAM disk, for one, cannot tell.
  // Messages show it, so it takes the usual form.
  if (name.starts_with(kVerbatimShare)) return name.replace(0, kVerbatimShare.size(), LR"(\\)");
  return name.starts_with(kVerbatim) ? name.substr(kVerbatim.size()) : name;
}

Fault rename_over(const Path& from, const Path& to) {
  const std::wstring source = full_name(from);
  const std::wstring target = full_name(to);
  if (rename_as_posix(source, target)) return 0;
  const Fault fault = move_name(source, target, MOVEFILE_REPLACE_EXISTING);
  if (FileStatus old; fault == 0 || status_of(to, old) != 0 || !old.is_regular()) return fault;
  return rename_in_two_steps(source, target);
}

void remove(const Path& path) {
  const std::wstring name = full_name(path);
  if (DeleteFileW(name.c_str()) == FALSE) remove_when_closed(name);
}

void flush_names(const Path& folder) { flush_name(folder); }

// Only an administrator may flush a whole disk.
void flush_all(const Path& folder) {
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end;
       !error && entry != end; entry.increment(error)) {
    flush_name(entry->path());
  }
  flush_name(folder);
}

Fault open(const Path& path, Access access, int& descriptor) {
  const bool only_reads = access == Access::kRead || access == Access::kProbeReading;
  return give_descriptor(
      open_name(full_name(path), only_reads ? GENERIC_READ : GENERIC_READ | GENERIC_WRITE,
                FILE_ATTRIBUTE_NORMAL, access == Access::kCreate ? CREATE_NEW : OPEN_EXISTING),
      descriptor);
}

Fault close(int descriptor) { return _close(descriptor) == 0 ? 0 : errno; }

std::optional<int> duplicate_if_plenty(int descriptor) {
  constexpr int kMostDescriptors = 2048;  // In msvcrt.dll.
  int own = -1;
  if (give_descriptor(duplicate(descriptor), own) != 0) return {};
  if (own <= kMostDescriptors / 4) return own;
  close(own);
  return {};
}

Fault status_of(int descriptor, FileStatus& status) {
  return status_of_handle(handle_of(descriptor), status);
}

void set_permissions(int descriptor, uint32_t permissions) {
  FILE_BASIC_INFO old{};
  if (GetFileInformationByHandleEx(handle_of(descriptor), FileBasicInfo, &old, sizeof(old)) ==
      FALSE) {
    return;
  }
  FILE_BASIC_INFO wanted{};  // A time of zero is left as it is.
  wanted.FileAttributes = (old.FileAttributes & ~DWORD{FILE_ATTRIBUTE_READONLY}) |
                          ((permissions & 0200) == 0 ? FILE_ATTRIBUTE_READONLY : 0);
  if (wanted.FileAttributes != old.FileAttributes)
    SetFileInformationByHandle(handle_of(descriptor), FileBasicInfo, &wanted, sizeof(wanted));
}

// Windows bars others from the locked bytes, so the lock is on one that no file reaches.
bool try_lock(int descriptor, Lock lock) {
  OVERLAPPED at = position(int64_t{1} << 62);
  const DWORD kind = lock == Lock::kExclusive ? LOCKFILE_EXCLUSIVE_LOCK : 0;
  return LockFileEx(handle_of(descriptor), kind | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &at) !=
             FALSE ||
         GetLastError() != ERROR_LOCK_VIOLATION;
}

Fault read_at(int descriptor, int64_t offset, void* data, int64_t bytes) {
  return transfer(ReadFile, descriptor, offset, static_cast<char*>(data), bytes);
}

Fault write_at(int descriptor, int64_t offset, const void* data, int64_t bytes) {
  return transfer(WriteFile, descriptor, offset, static_cast<const char*>(data), bytes);
}

// A file that is not marked as sparse has its space as soon as it has its size.
Fault reserve(int descriptor, int64_t bytes) {
  FileStatus status;
  if (const Fault fault = status_of(descriptor, status); fault != 0) return fault;
  return status.size < bytes ? resize(descriptor, bytes) : 0;
}

Fault resize(int descriptor, int64_t bytes) {
  FILE_END_OF_FILE_INFO end{};
  end.EndOfFile.QuadPart = bytes;
  return fault_of(
      SetFileInformationByHandle(handle_of(descriptor), FileEndOfFileInfo, &end, sizeof(end)));
}

Fault flush(int descriptor) { return fault_of(FlushFileBuffers(handle_of(descriptor))); }

std::optional<int> descriptor_named(const Path& /*path*/) { return {}; }

Fault open_stream(const Path& path, std::optional<int> descriptor, std::FILE*& stream) {
  int own = -1;
  const Fault fault = give_descriptor(
      descriptor ? duplicate(*descriptor) : open_name(full_name(path), GENERIC_WRITE, 0), own);
  if (fault != 0) return fault;
  stream = _fdopen(own, "wb");
  if (stream != nullptr) return 0;
  close(own);
  return EMFILE;
}

}  // namespace tileq::os
