// All that libtileq asks of the operating system. posix.cpp and windows.cpp each define it.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/file_status.h"

namespace tileq::os {

using Path = std::filesystem::path;

// Why a call failed, or 0. It is an errno wherever one fits, so messages are alike on every system.
using Fault = int;
std::string describe(Fault fault);

// ---- The machine

// Empty if the system does not say.
std::string cpu_name();
// Lets the whole process use AMX's tiles, if the system will.
bool permit_amx();
struct ArmFeatures {
  bool dots = false;
  bool i8mm = false;
};
ArmFeatures arm_features();
// How many CPUs the process may keep busy, if its time is rationed.
std::optional<int> cpu_limit();
// In bytes, as base/buffer.h describes them.
int64_t memory_limit();
std::optional<int64_t> available_memory();
int64_t resident_memory();

// Calls destroy(object) when this thread ends.
void at_thread_exit(void (*destroy)(void*), void* object);

// ---- Pages

// They are zeroed, and huge if the system allows.
Fault allocate_pages(size_t bytes, void*& address);
void free_pages(void* address, size_t bytes);
// Read-only. The mapping outlasts the descriptor.
Fault map_file(int descriptor, size_t bytes, void*& address);
void unmap_file(void* address, size_t bytes);
// Hints about part of a mapped file: it is about to be read, or it need no longer be in memory.
void populate(void* address, size_t bytes);
void release(void* address, size_t bytes);

// ---- Names

// Path's own conversions use some other encoding on Windows, so these take their place. There,
// text that is not UTF-8 is refused.
Path from_utf8(std::string_view text);
std::string to_utf8(const Path& path);
// Or else they are any bytes.
bool names_are_unicode();

Fault status_of(const Path& path, FileStatus& status);
// What a symbolic link points to, for a message. None for anything else.
std::optional<Path> link_target(const Path& path);
// Absolute, and with every link followed. Throws if there is no such file.
Path real_path(const Path& path);
// Both also take a file that is open or mapped, which then stays as it was for those who hold it.
Fault rename_over(const Path& from, const Path& to);
void remove(const Path& path);
// Wait until the disk has the folder's list of names, or else all that was written below it too.
void flush_names(const Path& folder);
void flush_all(const Path& folder);

// ---- Open files. Descriptors are the C library's, and no child process inherits one.

enum class Access {
  kRead,
  kUpdate,
  kCreate,  // Fails with EEXIST if the name is taken.
  // These two are only for locking, and never wait for the other end of a pipe.
  kProbeReading,
  kProbeWriting
};
Fault open(const Path& path, Access access, int& descriptor);
Fault close(int descriptor);
// Another descriptor of the same file, or none if the process is getting short of them.
std::optional<int> duplicate_if_plenty(int descriptor);
Fault status_of(int descriptor, FileStatus& status);
void set_permissions(int descriptor, uint32_t permissions);

// False if another descriptor has a lock in the way. A lock hinders only other locks, and ends with
// its descriptor. A file system without locks grants them all.
enum class Lock { kShared, kExclusive };
bool try_lock(int descriptor, Lock lock);

// These move all the bytes, or fail.
Fault read_at(int descriptor, int64_t offset, void* data, int64_t bytes);
Fault write_at(int descriptor, int64_t offset, const void* data, int64_t bytes);
// Grows the file to `bytes` if it is shorter, and takes the space on the disk now.
Fault reserve(int descriptor, int64_t bytes);
Fault resize(int descriptor, int64_t bytes);
Fault flush(int descriptor);

// The descriptor that a name such as /dev/fd/3 stands for.
std::optional<int> descriptor_named(const Path& path);
// For adding to a pipe or a device: through `descriptor`, if it is already open.
Fault open_stream(const Path& path, std::optional<int> descriptor, std::FILE*& stream);

}  // namespace tileq::os
