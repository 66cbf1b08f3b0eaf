// A matmul whose only reader works value by value hands it each block of sums while that is still
// in the cache. The results are the same bits, and the products never travel to memory and back.
#pragma once

#include <map>
#include <vector>

#include "ggml/graph.h"

namespace tileq::cpu {

struct FusedMatmul {
  enum class Finish {
    kNone,
    kAdd,  // Of the node's second input.
    kGelu,
    kSwiglu,  // Of two matrices of one format: the gate, and then the other.
  };

  std::vector<op::Matmul> factors;
  Finish finish = Finish::kNone;
  bool is_routed = false;  // The matrices are stacks of experts, and the second input their Route.
};

// The graph's nodes, under the same ids. A reader that has taken matmuls in reads their input
// first. They are left as an op::Input of width 0.
struct FusedGraph {
  std::vector<Node> nodes;
  std::map<NodeId, FusedMatmul> matmuls;  // In place of those readers' own ops.
};

FusedGraph fuse(const Graph& graph);

}  // namespace tileq::cpu
