#pragma once

#include <cstdint>
#include <vector>

#include "ggml/backend.h"
#include "ggml/graph.h"

namespace tileq {

// Where each node's rows lie in one arena. A node's place is reused once its last reader has run,
// and never overlaps that of its own inputs.
struct MemoryPlan {
  static constexpr int64_t kAlignment = 256;

  std::vector<int64_t> offsets;  // In bytes, by node.
  int64_t bytes = 0;
};

int64_t node_bytes(const Node& node, const Limits& limits);

// A node of width 0 takes no place.
MemoryPlan plan_memory(std::span<const Node> nodes, const Limits& limits);
inline MemoryPlan plan_memory(const Graph& graph, const Limits& limits) {
  return plan_memory(graph.nodes(), limits);
}

}  // namespace tileq
