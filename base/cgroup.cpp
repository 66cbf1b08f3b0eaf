#include "base/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

#include "base/parallel.h"

namespace tileq {
namespace {

// Without a limit, version 2 has the word "max" for the time, and version 1 has -1.
std::optional<int> quota_in(const std::filesystem::path& folder) {
  int64_t time = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> time >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> time;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (time <= 0 || period <= 0) return {};
  return static_cast<int>(std::clamp<int64_t>(time / period, 1, kMaxThreads));
}

}  // namespace

std::optional<int> cpu_quota(const std::filesystem::path& root) {
  std::optional<int> least;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH. Version 2 names no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // Every group above limits it too. In a container, only the top one may be there.
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<int> own = quota_in(root / "sys/fs/cgroup" / controllers / group);
      if (own && (!least || *own < *least)) least = own;
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace tileq
