#include "backends/cpu/fusion.h"

#include <utility>

namespace tileq::cpu {

FusedGraph fuse(const Graph& graph) {
  using Finish = FusedMatmul::Finish;
  std::vector<int> readers(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    for (const NodeId input : node.inputs) ++readers[input];
  }
  const auto private_matmul = [&](NodeId id) {
    return readers[id] == 1 ? std::get_if<op::Matmul>(&graph.node(id).op) : nullptr;
  };
  const auto can_pair = [&](NodeId a, NodeId b) {
    const op::Matmul* first = private_matmul(a);
    const op::Matmul* second = private_matmul(b);
    return first != nullptr && second != nullptr && graph.node(a).inputs == graph.node(b).inputs &&
           first->matrix->format == second->matrix->format && first->sensitive == second->sensitive;
  };

  FusedGraph fused{graph.nodes(), {}};
  for (NodeId id = 0; id < std::ssize(fused.nodes); ++id) {
    const Node& node = graph.node(id);
    const auto take_in = [&](const std::vector<NodeId>& matmuls, Finish finish) {
      fused.matmuls[id].finish = finish;
      for (const NodeId matmul : matmuls) {
        fused.matmuls[id].factors.push_back(*private_matmul(matmul));
        fused.nodes[id].inputs = std::exchange(fused.nodes[matmul], {op::Input{}, {}}).inputs;
      }
    };
    if (std::holds_alternative<op::Add>(node.op) && private_matmul(node.inputs[1]) != nullptr) {
      take_in({node.inputs[1]}, Finish::kAdd);
      fused.nodes[id].inputs.push_back(node.inputs[0]);
    } else if (std::holds_alternative<op::Gelu>(node.op) &&
               private_matmul(node.inputs[0]) != nullptr) {
      take_in(node.inputs, Finish::kGelu);
    } else if (std::holds_alternative<op::Swiglu>(node.op) &&
               can_pair(node.inputs[0], node.inputs[1])) {
      take_in(node.inputs, Finish::kSwiglu);
    }
  }
  return fused;
}

}  // namespace tileq::cpu
