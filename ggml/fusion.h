// The pass between a graph and a backend. It merges nodes into the fused steps that the backend
// has, so that what lies between them never travels to memory and back.
// No result changes, but as latent_heads says.
#pragma once

#include <vector>

#include "ggml/graph.h"

namespace tileq {

// The fused steps that a backend has. A node is merged only into its sole reader.
struct Fusions {
  // gelu(a) * b, as Function::kGeglu.
  bool gated_gelu = false;
  // A Matmul with Node::finish: a function of the product alone, or the sum of the node's second
  // input and the product.
  bool finished_matmul = false;
  // A Matmul or Experts with Node::second and Node::finish: the gate and the up projection of a
  // feed-forward block, if they have one input and one format.
  bool gated_matmuls = false;
  // A LatentAttention with `keys` and `values`: the Experts that make its first input and take its
  // result, if both give each head a matrix. The step may reorder the products, and so round anew.
  bool latent_heads = false;
};

// The nodes to run, in order, and numbered afresh. A fused one takes the place of its last part.
std::vector<Node> fuse(const Graph& graph, const Fusions& fusions);

}  // namespace tileq
