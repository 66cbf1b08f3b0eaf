#pragma once

#include <array>
#include <cstdint>
#include <utility>

namespace tileq {

// What the system knows of a file, with any link followed.
struct FileStatus {
  enum class Kind { kStream, kRegular, kFolder };  // A stream is a pipe, a socket or a device.
  using Time = std::array<int64_t, 2>;             // Only for telling whether two are the same.

  Kind kind = Kind::kStream;
  std::pair<uint64_t, uint64_t> identity;  // Its disk, and its number there.
  int64_t size = 0;
  uint32_t permissions = 0;  // As POSIX numbers them.
  uint64_t links = 0;
  std::pair<uint32_t, uint32_t> owners;  // User and group. Zero on Windows.
  Time written{};
  Time changed{};  // Its bytes or any of the above. No program can set it. Zero on Windows.

  bool is_regular() const { return kind == Kind::kRegular; }
};

}  // namespace tileq
