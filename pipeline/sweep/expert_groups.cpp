#include "pipeline/sweep/expert_groups.h"

#include <algorithm>

#include "base/error.h"

namespace tileq {
namespace {

// The length of a pair's row of the first input, if the node treats each pair by that route.
std::optional<int64_t> pair_columns(const Node& node, NodeId route) {
  if (node.inputs.size() != 2 || node.inputs[1] != route) return {};
  if (const auto* experts = std::get_if<op::Experts>(&node.op)) return experts->stack->columns();
  if (const auto* gather = std::get_if<op::Gather>(&node.op)) return gather->columns;
  if (const auto* watch = std::get_if<op::Watch>(&node.op)) return watch->columns;
  return {};
}

// Rewrites the experts' nodes for rows of one pair each, and for the group's share of each tensor.
class GroupBuilder {
 public:
  GroupBuilder(const Graph& whole, GraphPart& part) : whole_(whole), part_(part) {}

  void add(const std::vector<NodeId>& nodes) {
    Graph& graph = part_.graph;
    const ExpertGroups& groups = part_.groups;
    for (const NodeId id : nodes) {
      const Node& node = whole_.node(id);
      for (const NodeId input : node.inputs) {
        if (input == groups.route || std::ranges::count(nodes, input) > 0 ||
            renamed_.contains(input)) {
          continue;
        }
        const int64_t width =
            pair_columns(node, groups.route).value_or(whole_.width(input) / groups.used);
        renamed_[input] = graph.input(width);
        part_.takes.push_back({input, width});
      }
    }
    const NodeId indices = graph.input(1);
    renamed_[groups.route] = graph.given_route({part_.experts()}, indices, graph.input(1));
    for (const NodeId id : nodes) {
      Node node = whole_.node(id);
      for (NodeId& input : node.inputs) input = renamed_.at(input);
      std::visit([&](auto& op) { narrow(op); }, node.op);
      renamed_[id] = graph.append(std::move(node.op), std::move(node.inputs));
      if (graph.width(renamed_[id]) == 0) part_.watches.push_back(id);
    }
    part_.yields = {{groups.results, graph.nodes().back().width}};
  }

 private:
  // `all` has an equal stretch for each expert.
  std::vector<int32_t> own_stretch(const std::vector<int32_t>& all) const {
    const int64_t each = std::ssize(all) / part_.groups.experts;
    const auto first = all.begin() + part_.first_expert * each;
    return {first, first + part_.experts() * each};
  }

  const Tensor* own_rows(const Tensor& all, std::vector<int64_t> shape) {
    const int64_t skipped = part_.first_expert * (all.rows() / part_.groups.experts);
    Tensor own = all;
    own.shape = std::move(shape);
    if (all.column_orders() > 1) own.column_order = own_stretch(all.column_order);
    if (const MappedRows* rows = all.mapped()) {
      own.read_rows = MappedRows{rows->file, rows->start + skipped * rows->stride, rows->stride};
    } else {
      own.read_rows = [&all, skipped](int64_t first, int64_t count, uint8_t* out) {
        all.read_rows(skipped + first, count, out);
      };
    }
    return part_.graph.hold(std::move(own));
  }

  void narrow(op::Experts& op) {
    const Tensor& all = *op.stack;
    op.stack = own_rows(all, {all.columns(), all.matrix_rows(), part_.experts()});
    if (op.bias != nullptr) op.bias = own_rows(*op.bias, {all.matrix_rows(), part_.experts()});
    part_.weights.push_back({&all, op.stack, part_.first_expert});
  }
  void narrow(op::Gather& op) const {
    if (op.columns > 0) {
      op.sources = own_stretch(op.sources);
    } else {
      op.sources.resize(op.sources.size() / part_.groups.used);
    }
  }
  void narrow(op::Watch& op) const {
    op.see = [see = op.see, first = part_.first_expert](
                 int64_t expert, std::span<const float> row) { see(first + expert, row); };
  }
  static void narrow(op::Map& /*op*/) {}
  static void narrow(op::Columns& /*op*/) {}
  template <class Other>
  static void narrow(Other& /*op*/) {
    fail("these experts cannot be run a few at a time");
  }

  const Graph& whole_;
  GraphPart& part_;
  std::map<NodeId, NodeId> renamed_;
};

}  // namespace

std::optional<MixtureNodes> find_mixture(const Graph& graph, const std::vector<NodeId>& nodes) {
  const auto route = std::ranges::find_if(
      nodes, [&](NodeId id) { return std::holds_alternative<op::Route>(graph.node(id).op); });
  if (route == nodes.end()) return {};
  MixtureNodes mixture{{*route, graph.experts_used(*route), graph.node(*route).experts}};
  for (const NodeId id : nodes) {
    const Node& node = graph.node(id);
    if (std::holds_alternative<op::Experts>(node.op) && node.inputs[1] == *route)
      mixture.groups.results = id;
  }
  std::set<NodeId> dependent;
  for (const NodeId id : nodes) {
    const Node& node = graph.node(id);
    if (!pair_columns(node, *route) &&
        std::ranges::none_of(node.inputs, [&](NodeId each) { return dependent.contains(each); })) {
      mixture.before.push_back(id);
      continue;
    }
    dependent.insert(id);
    (id <= mixture.groups.results ? mixture.experts : mixture.after).push_back(id);
  }
  return mixture;
}

GraphPart expert_group(const Graph& graph, int64_t stage, const MixtureNodes& mixture,
                       int64_t first_expert) {
  GraphPart part{stage, GraphPart::Kind::kExperts, mixture.groups, first_expert};
  part.takes_outputs = graph.node(mixture.groups.route).outputs_only;
  GroupBuilder(graph, part).add(mixture.experts);
  return part;
}

}  // namespace tileq
