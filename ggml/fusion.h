// The pass between a graph and a backend. It merges nodes into the fused steps that the backend
// has, so that what lies between them never travels to memory and back.
// No result changes but by rounding, and on the CPU only as latent_heads says.
#pragma once

#include <functional>
#include <vector>

#include "ggml/graph.h"

namespace tileq {

inline constexpr int kMaxAddends = 2;
inline constexpr int kMaxSiblings = 4;

// The fused steps that a backend has. But for preludes, a node is merged only into its sole reader.
struct Fusions {
  // gelu(a) * b, as Function::kGeglu.
  bool gated_gelu = false;
  // A Matmul with Node::finish: a function of the product alone, or the sum of the node's second
  // input and the product.
  bool finished_matmul = false;
  // A Matmul or Experts with Node::second and Node::finish: the gate and the up projection of a
  // feed-forward block, if they have one input and one format.
  bool gated_matmuls = false;
  // The same with no Node::second: each matrix is a gate in its upper half, and an up projection.
  bool gated_halves = false;
  // A LatentAttention with `keys` and `values`: the Experts that make its first input and take its
  // result, if both give each head a matrix. The step may reorder the products, and so round anew.
  bool latent_heads = false;
  // A Matmul, Norm or Blend with Node::addends: so many of its last inputs are added to its result,
  // in order. Before those, a Matmul with three other inputs adds the Blend of the second and
  // third.
  bool sums = false;
  // A Norm with Node::finish: a function of its second input and its result.
  bool gated_norm = false;
  // A Matmul with Node::siblings: all the products of its input, itself first, side by side.
  bool siblings = false;
  // Steps with Node::preludes, in place of the Columns, Norm and Rope nodes that they read.
  bool preludes = false;
  // Where a matrix is kept, unless that is always 0. One that is elsewhere is only ever fused with
  // the other half of its gate, and only if that is in the same place.
  std::function<int(const Tensor&)> place{};
};

// See Fusions::sums.
inline bool adds_blend(const Node& node) {
  return std::holds_alternative<op::Matmul>(node.op) && std::ssize(node.inputs) == node.addends + 3;
}

// The nodes to run, in order, and numbered afresh. A fused one takes the place of its last part.
std::vector<Node> fuse(const Graph& graph, const Fusions& fusions);

}  // namespace tileq
