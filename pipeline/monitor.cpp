#include "pipeline/monitor.h"

#include <fmt/format.h>

namespace tileq {

const char* stage_name(Stage stage) {
  constexpr const char* kNames[] = {"measuring", "writing",    "collecting",  "scoring",
                                    "comparing", "generating", "downloading", "sweeping"};
  return kNames[static_cast<size_t>(stage)];
}

std::string size_text(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (bytes >= 1 << 30) return fmt::format("{:.2f} GiB", size / (1 << 30));
  if (bytes >= 1 << 20) return fmt::format("{:.2f} MiB", size / (1 << 20));
  return fmt::format("{:.2f} KiB", size / (1 << 10));
}

std::string duration_text(double seconds) {
  if (seconds < 600) return fmt::format("{:.0f} s", seconds);
  if (seconds < 7200) return fmt::format("{:.0f} min", seconds / 60);
  return fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace tileq
