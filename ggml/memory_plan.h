#pragma once

#include <cstdint>
#include <vector>

#include "ggml/batch.h"

namespace tileq {

// Where each node's rows lie in one arena. A node's place is reused once its last reader has run,
// and never overlaps that of its own inputs. Every op::Input has its place from the start.
struct MemoryPlan {
  static constexpr int64_t kAlignment = 256;

  std::vector<int64_t> offsets;  // In bytes, by node.
  int64_t bytes = 0;
};

int64_t node_bytes(const Shape& node, const Limits& limits);

// A node of width 0 takes no place.
MemoryPlan plan_memory(const Outline& graph, const Limits& limits);

}  // namespace tileq
