#include "ggml/fusion.h"

#include <algorithm>
#include <utility>

#include "ggml/preludes.h"

namespace tileq {
namespace {

class Fuser {
 public:
  Fuser(const Graph& graph, const Fusions& fusions)
      : fusions_(fusions), nodes_(graph.nodes()), readers_(nodes_.size()), merged_(nodes_.size()) {
    for (const Node& node : nodes_) {
      for (const NodeId input : node.inputs) ++readers_[input];
    }
  }

  std::vector<Node> run() && {
    // In this order, or a GELU would go to its matmul before its gate was seen.
    for (Node& node : nodes_) {
      if (fusions_.gated_gelu) gate_gelu(node);
    }
    for (size_t id = 0; id < nodes_.size(); ++id) {
      if (fusions_.gated_matmuls) gate_matmuls(nodes_[id]);
      if (fusions_.gated_halves) gate_halves(nodes_[id]);
      if (fusions_.finished_matmul && !merged_[id]) finish_matmul(nodes_[id]);
      if (fusions_.sums) take_addend(nodes_[id]);
      if (fusions_.gated_norm) gate_norm(nodes_[id]);
    }
    for (Node& node : nodes_) {
      if (fusions_.latent_heads) join_latent_heads(node);
    }
    share_constant_routes();
    return without(std::move(nodes_), merged_);
  }

 private:
  static bool applies(const Node& node, Function function) {
    const auto* map = std::get_if<op::Map>(&node.op);
    return map != nullptr && map->function == function;
  }

  // The product that a node is, if a reader can take it in. Otherwise its matrix is null.
  op::Matmul product(NodeId id, int readers = 1) const {
    const Node& node = nodes_[id];
    if (readers_[id] != readers || node.finish || addends_of(node) > 0) return {nullptr};
    if (const auto* experts = std::get_if<op::Experts>(&node.op))
      return {experts->stack, experts->bias};
    const auto* matmul = std::get_if<op::Matmul>(&node.op);
    return matmul == nullptr ? op::Matmul{nullptr} : *matmul;
  }

  // The reader, a Map, becomes that node with itself as the finish.
  void take_in(Node& reader, NodeId id) {
    reader.finish = std::get<op::Map>(reader.op);
    reader.op = nodes_[id].op;
    reader.inputs = nodes_[id].inputs;
    merged_[id] = true;
  }

  void gate_gelu(Node& node) {
    if (!applies(node, Function::kMultiply)) return;
    for (const int side : {0, 1}) {
      const NodeId gelu = node.inputs[side];
      if (readers_[gelu] != 1 || !applies(nodes_[gelu], Function::kGelu)) continue;
      node.op = op::Map{Function::kGeglu};
      node.inputs = {nodes_[gelu].inputs[0], node.inputs[1 - side]};
      merged_[gelu] = true;
      return;
    }
  }

  static bool is_gate(const Node& node) {
    return applies(node, Function::kSwiglu) || applies(node, Function::kGeglu) ||
           applies(node, Function::kClampedSwiglu);
  }

  void gate_halves(Node& node) {
    if (!is_gate(node) || nodes_[node.inputs[0]].inputs.empty()) return;
    const NodeId id = nodes_[node.inputs[0]].inputs[0];
    const Tensor* both = product(id, 2).matrix;
    if (both == nullptr || place_of(nodes_[id], fusions_) != 0) return;
    for (const int side : {0, 1}) {
      const Node& half = nodes_[node.inputs[side]];
      const auto* columns = std::get_if<op::Columns>(&half.op);
      if (columns == nullptr || half.inputs[0] != id || readers_[node.inputs[side]] != 1 ||
          columns->piece != both->matrix_rows() || 2 * columns->count != columns->piece ||
          columns->first != side * columns->count) {
        return;
      }
    }
    merged_[node.inputs[0]] = merged_[node.inputs[1]] = true;
    take_in(node, id);
  }

  void gate_matmuls(Node& node) {
    if (!is_gate(node)) return;
    const op::Matmul gate = product(node.inputs[0]);
    const op::Matmul up = product(node.inputs[1]);
    if (gate.matrix == nullptr || up.matrix == nullptr ||
        nodes_[node.inputs[0]].inputs != nodes_[node.inputs[1]].inputs ||
        gate.matrix->format != up.matrix->format || gate.sensitive != up.sensitive ||
        gate.matrix->columns() != up.matrix->columns() ||
        place_of(nodes_[node.inputs[0]], fusions_) != place_of(nodes_[node.inputs[1]], fusions_)) {
      return;
    }
    node.second = up;
    merged_[node.inputs[1]] = true;
    take_in(node, node.inputs[0]);
  }

  void finish_matmul(Node& node) {
    const bool adds = applies(node, Function::kAdd);
    if (!adds && !(std::holds_alternative<op::Map>(node.op) && node.inputs.size() == 1)) return;
    const NodeId addend = node.inputs.front();
    const NodeId id = node.inputs.back();
    if (product(id).matrix == nullptr || !std::holds_alternative<op::Matmul>(nodes_[id].op)) return;
    take_in(node, id);
    if (adds) node.inputs.push_back(addend);
  }

  static int addends_of(const Node& node) { return node.addends + (adds_blend(node) ? 1 : 0); }

  void take_addend(Node& sum) {
    if (!applies(sum, Function::kAdd)) return;
    for (const int side : {1, 0}) {
      const NodeId id = sum.inputs[side];
      const Node& term = nodes_[id];
      const bool can_add = std::holds_alternative<op::Matmul>(term.op) ||
                           std::holds_alternative<op::Norm>(term.op) ||
                           std::holds_alternative<op::Blend>(term.op);
      if (!can_add || readers_[id] != 1 || term.finish || addends_of(term) == kMaxAddends ||
          place_of(term, fusions_) != 0) {
        continue;
      }
      const NodeId addend = sum.inputs[1 - side];
      const Node& other = nodes_[addend];
      sum = term;
      merged_[id] = true;
      if (std::holds_alternative<op::Matmul>(term.op) && term.inputs.size() == 1 &&
          std::holds_alternative<op::Blend>(other.op) && other.addends == 0 &&
          readers_[addend] == 1) {
        sum.inputs.insert(sum.inputs.end(), other.inputs.begin(), other.inputs.end());
        merged_[addend] = true;
      } else if (addends_of(term) == 0 && applies(other, Function::kAdd) && readers_[addend] == 1) {
        sum.inputs.insert(sum.inputs.end(), other.inputs.begin(), other.inputs.end());
        sum.addends = 2;
        merged_[addend] = true;
      } else {
        sum.inputs.push_back(addend);
        ++sum.addends;
      }
      return;
    }
  }

  void gate_norm(Node& node) {
    if (!std::holds_alternative<op::Map>(node.op) || node.inputs.size() != 2) return;
    const NodeId gate = node.inputs[0];
    const NodeId id = node.inputs[1];
    if (!std::holds_alternative<op::Norm>(nodes_[id].op) || nodes_[id].inputs.size() > 1 ||
        readers_[id] != 1)
      return;
    take_in(node, id);
    node.inputs.push_back(gate);
  }

  // Each layer of latent attention asks for the same one.
  void share_constant_routes() {
    std::map<int64_t, NodeId> firsts;
    for (size_t id = 0; id < nodes_.size(); ++id) {
      for (NodeId& input : nodes_[id].inputs) {
        if (merged_[id] || !std::holds_alternative<op::EveryExpert>(nodes_[input].op)) continue;
        const NodeId first = firsts.try_emplace(nodes_[input].experts, input).first->second;
        if (first != input) merged_[std::exchange(input, first)] = true;
      }
    }
  }

  // The stack of a node that is only a product for each of `heads`, of a head's size. Or else null.
  const Tensor* head_stack(const Node& node, int64_t heads) const {
    const auto* experts = std::get_if<op::Experts>(&node.op);
    if (experts == nullptr || experts->bias != nullptr || node.finish) return nullptr;
    const Tensor* stack = experts->stack;
    const bool fits = std::holds_alternative<op::EveryExpert>(nodes_[node.inputs[1]].op) &&
                      stack->matrices() == heads &&
                      nodes_[node.inputs[0]].width == heads * stack->columns() &&
                      std::max(stack->columns(), stack->matrix_rows()) <= kMaxHeadSize;
    return fits ? stack : nullptr;
  }

  void join_latent_heads(Node& node) {
    if (node.inputs.empty()) return;
    const NodeId id = node.inputs[0];
    const auto* attention = std::get_if<op::LatentAttention>(&nodes_[id].op);
    if (attention == nullptr || attention->keys != nullptr) return;
    std::vector<NodeId> inputs = nodes_[id].inputs;
    const int64_t heads = nodes_[id].width / nodes_[inputs[2]].width;
    const Tensor* keys = head_stack(nodes_[inputs[0]], heads);
    const Tensor* values = head_stack(node, heads);
    if (keys == nullptr || values == nullptr || readers_[id] != 1 || readers_[inputs[0]] != 1)
      return;
    merged_[id] = merged_[inputs[0]] = true;
    inputs[0] = nodes_[inputs[0]].inputs[0];
    node.op = op::LatentAttention{attention->scale, keys, values};
    node.inputs = std::move(inputs);
  }

  const Fusions& fusions_;
  std::vector<Node> nodes_;
  std::vector<int> readers_;
  std::vector<bool> merged_;  // Into its reader.
};

}  // namespace

std::vector<Node> fuse(const Graph& graph, const Fusions& fusions) {
  std::vector<Node> nodes = Fuser(graph, fusions).run();
  if (fusions.siblings) nodes = join_siblings(std::move(nodes), fusions);
  if (fusions.preludes) nodes = make_preludes(std::move(nodes), fusions);
  return fusions.siblings ? with_routes_early(std::move(nodes)) : nodes;
}

}  // namespace tileq
