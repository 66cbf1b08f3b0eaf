#include "ggml/preludes.h"

#include <algorithm>

namespace tileq {
namespace {

// One input of one node.
struct Reader {
  NodeId node;
  int input;
};

std::vector<std::vector<Reader>> readers_of(const std::vector<Node>& nodes) {
  std::vector<std::vector<Reader>> readers(nodes.size());
  for (NodeId id = 0; id < std::ssize(nodes); ++id) {
    for (int i = 0; i < std::ssize(nodes[id].inputs); ++i)
      readers[nodes[id].inputs[i]].push_back({id, i});
  }
  return readers;
}

std::vector<Node> reordered(std::vector<Node> nodes, const std::vector<NodeId>& order) {
  std::vector<Node> result;
  std::vector<NodeId> renamed(nodes.size());
  for (const NodeId id : order) {
    renamed[id] = static_cast<NodeId>(result.size());
    result.push_back(std::move(nodes[id]));
    for (NodeId& input : result.back().inputs) input = renamed[input];
  }
  return result;
}

// What a step can do to an input. It reads vectors, each of which has to lie in one piece.
struct Ability {
  int64_t length = 0;  // Of a vector. With 0 it can do nothing.
  bool norms = false;
  bool turns = false;
};

struct AbilityOf {
  int input;
  int64_t width;  // Of that input.
  bool has_finish;

  Ability first_only(Ability ability) const { return input == 0 ? ability : Ability{}; }

  Ability operator()(const op::Matmul& /*matmul*/) const { return first_only({width, true}); }
  Ability operator()(const op::Experts& op) const {
    return first_only({op.stack->columns(), true});
  }
  Ability operator()(const op::Attention& op) const {
    return input < 3 ? Ability{op.head_size, true, true} : Ability{};
  }
  Ability operator()(const op::Norm& op) const {
    return input == 1 && has_finish ? Ability{1} : first_only({op.gain->columns()});
  }
  Ability operator()(const op::GateRows& /*gate*/) const { return first_only({width, true}); }
  Ability operator()(const op::Rope& op) const { return first_only({op.head_size}); }
  Ability operator()(const op::Route& /*route*/) const { return {width}; }
  Ability operator()(const op::Columns& /*columns*/) const { return {width}; }
  Ability operator()(const op::Map& /*map*/) const { return {1}; }
  Ability operator()(const op::Convolution& /*convolution*/) const { return {1}; }
  Ability operator()(const op::DeltaRule& /*rule*/) const { return {input == 0 ? 0 : 1}; }
  Ability operator()(const auto& /*other*/) const { return {}; }
};

// As the step sees it.
int64_t input_width(const std::vector<Node>& nodes, Reader reader) {
  const Node& node = nodes[reader.node];
  const auto prelude = node.preludes.find(reader.input);
  return prelude == node.preludes.end() ? nodes[node.inputs[reader.input]].width
                                        : prelude->second.width;
}

Ability ability_of(const std::vector<Node>& nodes, Reader reader, const Fusions& fusions) {
  const Node& node = nodes[reader.node];
  if (place_of(node, fusions) != 0) return {};
  if (!std::holds_alternative<op::LatentAttention>(node.op))
    return std::visit(AbilityOf{reader.input, input_width(nodes, reader), node.finish.has_value()},
                      node.op);
  // The first two inputs are heads of the sizes of the next two.
  if (reader.input >= 4) return {};
  return {input_width(nodes, {reader.node, 2 + reader.input % 2}), true, true};
}

// The reader's prelude with the work of node `id` in front, if it can do that.
std::optional<Prelude> extended(const std::vector<Node>& nodes, NodeId id, Reader reader,
                                Ability ability) {
  const Node& source = nodes[id];
  const Node& node = nodes[reader.node];
  if (ability.length == 0 || source.addends > 0 || source.finish) return {};
  const auto found = node.preludes.find(reader.input);
  Prelude prelude = found == node.preludes.end() ? Prelude{id, source.width} : found->second;

  if (const auto* columns = std::get_if<op::Columns>(&source.op)) {
    if (!prelude.columns) {
      prelude.columns = *columns;
      return columns->count % ability.length == 0 ? std::optional(prelude) : std::nullopt;
    }
    prelude.columns->first += columns->first;
    return columns->count == source.width ? std::optional(prelude) : std::nullopt;
  }
  if (prelude.columns) return {};
  if (const auto* norm = std::get_if<op::Norm>(&source.op)) {
    if (!ability.norms || prelude.norm || norm->gain->columns() != ability.length) return {};
    prelude.norm = *norm;
    return prelude;
  }
  const auto* rope = std::get_if<op::Rope>(&source.op);
  if (rope == nullptr || !ability.turns || prelude.rope || rope->head_size != ability.length)
    return {};
  for (const auto& [input, other] : node.preludes) {
    if (other.rope && node.inputs.back() != source.inputs[1]) return {};
  }
  prelude.rope = *rope;
  prelude.turns_first = prelude.norm.has_value();
  return prelude;
}

}  // namespace

int place_of(const Node& node, const Fusions& fusions) {
  const Tensor* matrix = weights_of(node.op);
  return matrix != nullptr && fusions.place ? fusions.place(*matrix) : 0;
}

std::vector<Node> without(std::vector<Node> nodes, const std::vector<bool>& dropped) {
  std::vector<NodeId> order;
  for (NodeId id = 0; id < std::ssize(nodes); ++id) {
    if (!dropped[id]) order.push_back(id);
  }
  return reordered(std::move(nodes), order);
}

std::vector<Node> join_siblings(std::vector<Node> nodes, const Fusions& fusions) {
  const auto readers = readers_of(nodes);
  std::map<NodeId, std::vector<NodeId>> by_input;
  for (NodeId id = 0; id < std::ssize(nodes); ++id) {
    const Node& node = nodes[id];
    const auto takes_columns = [&](Reader each) {
      return ability_of(nodes, each, fusions).length > 0;
    };
    if (!std::holds_alternative<op::Matmul>(node.op) || node.inputs.size() > 1 ||
        place_of(node, fusions) != 0 || readers[id].empty() ||
        !std::ranges::all_of(readers[id], takes_columns)) {
      continue;
    }
    std::vector<NodeId>& family = by_input[node.inputs[0]];
    if (family.size() < kMaxSiblings) family.push_back(id);
  }

  std::vector<Node> order;
  std::vector<NodeId> renamed(nodes.size());
  std::map<NodeId, Node> parts;
  for (NodeId id = 0; id < std::ssize(nodes); ++id) {
    Node node = nodes[id];
    for (NodeId& input : node.inputs) input = renamed[input];
    const auto family = by_input.find(node.inputs.empty() ? -1 : nodes[id].inputs[0]);
    if (family != by_input.end() && family->second.size() > 1 && family->second[0] == id) {
      node.width = 0;
      for (const NodeId member : family->second) {
        node.siblings.push_back(nodes[member]);
        node.width += nodes[member].width;
      }
      int64_t first = 0;
      for (const NodeId member : family->second) {
        const Shape shape = Shape{nodes[member]};
        parts.emplace(member, Node{shape,
                                   op::Columns{first, shape.width, node.width},
                                   {static_cast<NodeId>(order.size())}});
        first += shape.width;
      }
      order.push_back(node);
    }
    renamed[id] = static_cast<NodeId>(order.size());
    order.push_back(parts.contains(id) ? parts.at(id) : node);
  }
  return order;
}

std::vector<Node> make_preludes(std::vector<Node> nodes, const Fusions& fusions) {
  auto readers = readers_of(nodes);
  std::vector<bool> dropped(nodes.size());
  for (auto id = static_cast<NodeId>(nodes.size()) - 1; id >= 0; --id) {
    std::vector<Prelude> preludes;
    for (const Reader reader : readers[id]) {
      if (auto prelude = extended(nodes, id, reader, ability_of(nodes, reader, fusions)))
        preludes.push_back(*prelude);
    }
    if (preludes.empty() || preludes.size() < readers[id].size()) continue;

    dropped[id] = true;
    const std::vector<NodeId>& sources = nodes[id].inputs;
    std::erase_if(readers[sources[0]],
                  [&](Reader each) { return each.node == id && each.input == 0; });
    for (size_t i = 0; i < preludes.size(); ++i) {
      const Reader reader = readers[id][i];
      Node& node = nodes[reader.node];
      const bool has_angles = std::ranges::any_of(
          node.preludes, [](const auto& entry) { return entry.second.rope.has_value(); });
      if (sources.size() > 1 && !has_angles) node.inputs.push_back(sources[1]);
      node.inputs[reader.input] = sources[0];
      node.preludes[reader.input] = preludes[i];
      readers[sources[0]].push_back(reader);
    }
  }
  return without(std::move(nodes), dropped);
}

std::vector<Node> with_routes_early(std::vector<Node> nodes) {
  const auto readers = readers_of(nodes);
  const auto moves = [&](NodeId id) {
    return std::holds_alternative<op::Route>(nodes[id].op) && id + 1 < std::ssize(nodes) &&
           std::holds_alternative<op::Matmul>(nodes[nodes[id].inputs[0]].op);
  };
  std::vector<NodeId> order;
  for (NodeId id = 0; id < std::ssize(nodes); ++id) {
    if (!moves(id)) order.push_back(id);
    for (const Reader reader : readers[id]) {
      if (moves(reader.node)) order.push_back(reader.node);
    }
  }
  return reordered(std::move(nodes), order);
}

}  // namespace tileq
