#include "ggml/memory_plan.h"

#include <algorithm>
#include <map>

#include "base/arithmetic.h"

namespace tileq {

int64_t node_bytes(const Node& node, const Limits& limits) {
  const int64_t values =
      checked_product(node.width, node.outputs_only ? limits.outputs : limits.batch);
  return round_up(checked_product(values, sizeof(float)), MemoryPlan::kAlignment);
}

MemoryPlan plan_memory(std::span<const Node> nodes, const Limits& limits) {
  std::vector<size_t> last_reader(nodes.size());
  for (size_t id = 0; id < nodes.size(); ++id) {
    last_reader[id] = id;
    for (const NodeId input : nodes[id].inputs) last_reader[input] = id;
  }

  MemoryPlan plan;
  std::map<int64_t, size_t> live;  // By offset. A handful at a time, in a transformer.
  for (size_t id = 0; id < nodes.size(); ++id) {
    const int64_t bytes = node_bytes(nodes[id], limits);
    int64_t offset = 0;
    for (const auto& [start, holder] : live) {
      if (start - offset >= bytes) break;
      offset = start + node_bytes(nodes[holder], limits);
    }
    if (bytes > 0) live[offset] = id;
    plan.offsets.push_back(offset);
    plan.bytes = std::max(plan.bytes, offset + bytes);
    std::erase_if(live, [&](const auto& entry) { return last_reader[entry.second] == id; });
  }
  return plan;
}

}  // namespace tileq
