// Cuts a model's graph into parts that are loaded one at a time, and that a whole text then sweeps
// through. A part is one of Graph::stages. A layer with experts can be cut further:
//
//   all that does not depend on the experts -> a few experts, and so on -> their blend, and the
//   rest
//
// Each result of an expert is kept until the blend, which so adds them in its usual order. However
// a graph is cut, the CPU computes the same bits.
#pragma once

#include "ggml/graph.h"

namespace tileq {

// A pair is one token's use of one expert.
struct ExpertGroups {
  NodeId route = -1;
  int64_t used = 0;
  int64_t experts = 0;
  int64_t size = 0;     // Of each group but the last.
  NodeId results = -1;  // The node that the groups yield between them.
};

struct GraphPart {
  enum class Kind {
    kPlain,
    kExperts,  // It has a row for each pair of its group. Its last two inputs are their route.
    kBlend,    // It takes the groups' results.
  };
  // A node of the whole graph.
  struct Value {
    NodeId id;
    int64_t width;  // In this part.
  };
  // A matrix, stack or table.
  struct Weights {
    const Tensor* whole;
    const Tensor* own;  // The same, unless it is a group's share of a stack.
    int64_t first_matrix = 0;
  };

  int64_t stage = 0;
  Kind kind = Kind::kPlain;
  ExpertGroups groups{};
  int64_t first_expert = 0;

  Graph graph{};
  std::vector<Value> takes{};   // One for each op::Input.
  std::vector<Value> yields{};  // Side by side in its result.
  bool takes_outputs = false;   // They have rows only for a batch's outputs.
  std::vector<Weights> weights{};
  std::vector<NodeId> watches{};  // In the whole graph.

  int64_t experts() const { return std::min(groups.size, groups.experts - first_expert); }
};

// The graph must outlive them, and stay where it is.
class GraphParts {
 public:
  using Fits = std::function<bool(const GraphPart& part)>;
  enum class Mixtures { kWholeIfTheyFit, kAlwaysCut };

  // It takes as many experts at a time as fit, but at least one.
  GraphParts(const Graph& graph, const Fits& fits, Mixtures mixtures = Mixtures::kWholeIfTheyFit);

  const Graph& graph() const { return graph_; }
  std::span<const GraphPart> all() const { return parts_; }
  std::span<const GraphPart> of_stage(int64_t stage) const;
  size_t index_of(const GraphPart& part) const { return &part - parts_.data(); }
  const GraphPart& head() const { return parts_.back(); }

  // Whether that stage, or a later one, reads the node from another part.
  bool is_needed_from(int64_t stage, NodeId id) const;
  // Those of them that earlier stages make.
  std::vector<NodeId> entering(int64_t stage) const;
  // The most values for each token that the parts of one stage make, or that wait for it.
  int64_t most_values() const;

 private:
  void add_stage(int64_t stage, const Fits& fits, Mixtures mixtures);
  GraphPart plain_part(int64_t stage, const std::vector<NodeId>& nodes) const;

  const Graph& graph_;
  std::vector<NodeId> last_readers_;
  std::vector<GraphPart> parts_;
};

}  // namespace tileq
