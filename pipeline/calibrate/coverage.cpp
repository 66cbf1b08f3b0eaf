#include "pipeline/calibrate/coverage.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>

namespace tileq {

std::vector<std::string> coverage_report(const Coverage& coverage) {
  constexpr size_t kNamedExperts = 8;
  std::vector<std::string> lines(1);
  std::vector<double> all;
  // A layer's stacks share their route, so one speaks for them.
  std::set<std::string> layers;
  for (const auto& [name, counts] : coverage) {
    const std::string layer = name.substr(0, name.find(".ffn_"));
    // Outside the feed-forward block, no router chooses among a stack's matrices.
    if (layer == name) continue;
    if (counts.size() < 2 || !layers.insert(layer).second) continue;
    all.insert(all.end(), counts.begin(), counts.end());
    std::vector<size_t> unvisited;
    for (size_t expert = 0; expert < counts.size(); ++expert) {
      if (counts[expert] == 0) unvisited.push_back(expert);
    }
    if (unvisited.empty()) continue;
    lines.push_back(fmt::format(
        "in {}, {} of {} experts saw no token, so their columns count equally: {}{}", layer,
        unvisited.size(), counts.size(),
        fmt::join(std::span(unvisited).first(std::min(kNamedExperts, unvisited.size())), ", "),
        unvisited.size() > kNamedExperts ? ", ..." : ""));
  }
  if (all.empty()) return {};
  std::ranges::sort(all);
  lines[0] = fmt::format("coverage: {} of {} experts saw tokens",
                         all.size() - std::ranges::count(all, 0), all.size());
  if (all.back() > 1) {
    lines[0] += fmt::format("; the fewest {:.0f}, the median {:.0f}, the most {:.0f}", all.front(),
                            all[all.size() / 2], all.back());
  }
  return lines;
}

void report_coverage(const Coverage& coverage, Monitor& monitor) {
  const std::vector<std::string> lines = coverage_report(coverage);
  if (lines.empty()) return;
  monitor.log(lines[0]);
  for (const std::string& line : std::span(lines).subspan(1)) monitor.warn(line);
}

}  // namespace tileq
