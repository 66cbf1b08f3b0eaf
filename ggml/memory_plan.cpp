#include "ggml/memory_plan.h"

#include <algorithm>
#include <map>

#include "base/arithmetic.h"

namespace tileq {

int64_t node_bytes(const Shape& node, const Limits& limits) {
  const int64_t values =
      checked_product(node.width, node.outputs_only ? limits.outputs : limits.batch);
  return round_up(checked_product(values, sizeof(float)), MemoryPlan::kAlignment);
}

MemoryPlan plan_memory(const Outline& graph, const Limits& limits) {
  const std::vector<Outline::Entry>& nodes = graph.nodes;
  std::vector<size_t> last_reader(nodes.size());
  for (size_t id = 0; id < nodes.size(); ++id) {
    last_reader[id] = id;
    for (const NodeId input : nodes[id].inputs) last_reader[input] = id;
  }

  MemoryPlan plan{std::vector<int64_t>(nodes.size())};
  std::map<int64_t, size_t> live;  // By offset. A handful at a time, in a transformer.
  const auto place = [&](size_t id) {
    const int64_t bytes = node_bytes(nodes[id], limits);
    int64_t offset = 0;
    for (const auto& [start, holder] : live) {
      if (start - offset >= bytes) break;
      offset = start + node_bytes(nodes[holder], limits);
    }
    if (bytes > 0) live[offset] = id;
    plan.offsets[id] = offset;
    plan.bytes = std::max(plan.bytes, offset + bytes);
  };
  for (size_t id = 0; id < nodes.size(); ++id) {
    if (nodes[id].is_input) place(id);
  }
  for (size_t id = 0; id < nodes.size(); ++id) {
    if (!nodes[id].is_input) place(id);
    std::erase_if(live, [&](const auto& entry) { return last_reader[entry.second] == id; });
  }
  return plan;
}

}  // namespace tileq
