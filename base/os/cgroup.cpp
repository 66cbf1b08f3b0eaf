#include "base/os/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

#include "base/parallel.h"

namespace tileq {
namespace {

// Without a limit, version 2 has the word "max" for the time, and version 1 has -1.
std::optional<int> cpus_in(const std::filesystem::path& folder) {
  int64_t time = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> time >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> time;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (time <= 0 || period <= 0) return {};
  return static_cast<int>(std::clamp<int64_t>(time / period, 1, kMaxThreads));
}

std::optional<int64_t> bytes_in(const std::filesystem::path& folder) {
  std::optional<int64_t> least;
  // Above memory.high a process is not killed, but it all but stops.
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(folder / name) >> bytes)
      least = std::min(bytes, least.value_or(bytes));
  }
  return least;
}

template <class Number>
std::optional<Number> least_quota(const std::filesystem::path& root, const std::string& controller,
                                  std::optional<Number> (*quota_in)(const std::filesystem::path&)) {
  std::optional<Number> least;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH. Version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    // Every group above limits it too. In a container, only the top one may be there.
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<Number> own = quota_in(root / "sys/fs/cgroup" / controllers / group);
      if (own && (!least || *own < *least)) least = own;
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace

std::optional<int> cpu_quota(const std::filesystem::path& root) {
  return least_quota(root, "cpu", cpus_in);
}

std::optional<int64_t> memory_quota(const std::filesystem::path& root) {
  return least_quota(root, "memory", bytes_in);
}

}  // namespace tileq
