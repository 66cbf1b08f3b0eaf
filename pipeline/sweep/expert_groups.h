// Finds a layer's routed experts in a graph, and makes a part of a few of them.
#pragma once

#include "pipeline/sweep/parts.h"

namespace tileq {

// A stage's nodes, in three sets that can run in this order.
struct MixtureNodes {
  ExpertGroups groups;  // But for their size.
  std::vector<NodeId> before{};
  std::vector<NodeId> experts{};
  std::vector<NodeId> after{};
};

std::optional<MixtureNodes> find_mixture(const Graph& graph, const std::vector<NodeId>& nodes);

GraphPart expert_group(const Graph& graph, int64_t stage, const MixtureNodes& mixture,
                       int64_t first_expert);

}  // namespace tileq
