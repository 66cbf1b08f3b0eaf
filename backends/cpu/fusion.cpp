#include "backends/cpu/fusion.h"

#include <utility>

namespace tileq::cpu {

FusedGraph fuse(const Graph& graph) {
  using Finish = FusedMatmul::Finish;
  std::vector<int> readers(graph.nodes().size());
  for (const Node& node : graph.nodes()) {
    for (const NodeId input : node.inputs) ++readers[input];
  }
  const auto is_private = [&](NodeId id) {
    return readers[id] == 1 && std::holds_alternative<op::Matmul>(graph.node(id).op);
  };
  // Null in its matrix unless the node is a matmul or experts.
  const auto factor_of = [&](NodeId id) {
    const Op& op = graph.node(id).op;
    if (const auto* experts = std::get_if<op::Experts>(&op)) return op::Matmul{experts->stack};
    const auto* matmul = std::get_if<op::Matmul>(&op);
    return matmul == nullptr ? op::Matmul{nullptr} : *matmul;
  };
  const auto can_pair = [&](NodeId a, NodeId b) {
    const op::Matmul first = factor_of(a);
    const op::Matmul second = factor_of(b);
    return readers[a] == 1 && readers[b] == 1 && first.matrix != nullptr &&
           second.matrix != nullptr && graph.node(a).inputs == graph.node(b).inputs &&
           first.matrix->format == second.matrix->format && first.sensitive == second.sensitive &&
           first.matrix->columns() == second.matrix->columns();
  };

  FusedGraph fused{graph.nodes(), {}};
  for (NodeId id = 0; id < std::ssize(fused.nodes); ++id) {
    const Node& node = graph.node(id);
    const auto take_in = [&](const std::vector<NodeId>& matmuls, Finish finish) {
      fused.matmuls[id].finish = finish;
      for (const NodeId matmul : matmuls) {
        fused.matmuls[id].factors.push_back(factor_of(matmul));
        fused.matmuls[id].is_routed = std::holds_alternative<op::Experts>(graph.node(matmul).op);
        fused.nodes[id].inputs = std::exchange(fused.nodes[matmul], {op::Input{}, {}}).inputs;
      }
    };
    if (std::holds_alternative<op::Add>(node.op) && is_private(node.inputs[1])) {
      take_in({node.inputs[1]}, Finish::kAdd);
      fused.nodes[id].inputs.push_back(node.inputs[0]);
    } else if (std::holds_alternative<op::Gelu>(node.op) && is_private(node.inputs[0])) {
      take_in(node.inputs, Finish::kGelu);
    } else if (std::holds_alternative<op::Swiglu>(node.op) &&
               can_pair(node.inputs[0], node.inputs[1])) {
      take_in(node.inputs, Finish::kSwiglu);
    }
  }
  return fused;
}

}  // namespace tileq::cpu
