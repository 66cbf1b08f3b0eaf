// Linux's limits on a process, which it keeps in files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace tileq {

// How many CPUs this process's control groups let it keep busy, if they set a limit. It is rounded
// down, since threads that wait for each other all stall once the quota is spent, but is at
// least 1. `root` is where /proc and /sys are.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

// How many bytes they let it hold, if they set a limit.
std::optional<int64_t> memory_quota(const std::filesystem::path& root = "/");

}  // namespace tileq
