// What programs have to know of a graph, once its tensors are gone.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ggml/graph.h"

namespace tileq {

struct Outline {
  struct Entry : Shape {
    std::vector<NodeId> inputs;
    bool is_input;

    int64_t rows(int64_t tokens, int64_t outputs) const { return outputs_only ? outputs : tokens; }
  };

  // Both refuse an empty graph.
  explicit Outline(std::span<const Node> graph);
  Outline(const Graph& graph) : Outline(graph.nodes()) {}

  std::vector<Entry> nodes;
  std::vector<int64_t> input_widths;  // Of the op::Input nodes, in order.
  int64_t vocabulary = 0;             // 0 if it takes no token ids.
  int64_t positions = kMaxContext;    // That it has embeddings for.
};

// Tells models apart, by their nodes, their settings, and the first and last row of each tensor.
uint64_t fingerprint(const Graph& graph);

}  // namespace tileq
