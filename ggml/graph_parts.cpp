// Cuts a graph between its layers.
#include <algorithm>

#include "base/error.h"
#include "ggml/graph.h"

namespace tileq {

void Graph::carry(NodeId x) {
  if (node(x).outputs_only || node(x).experts > 0)
    fail("a route or output rows cannot be carried to another layer");
  carried_.insert(x);
}

Graph::Cut Graph::cut_after(NodeId residual) const {
  return {residual, std::max(residual, carried_.empty() ? 0 : *carried_.rbegin()) + 1};
}

Graph::Cut Graph::final_cut() const { return cut_after(static_cast<NodeId>(nodes_.size()) - 1); }

// Those that are made between `made_from` and the cut, and read between it and `read_before`.
std::vector<NodeId> Graph::carried_across(Cut cut, NodeId made_from, NodeId read_before) const {
  std::set<NodeId> found;
  for (NodeId reader = cut.next; reader < read_before; ++reader) {
    for (const NodeId id : node(reader).inputs) {
      if (id >= made_from && id < cut.next && carried_.contains(id)) found.insert(id);
    }
  }
  return {found.begin(), found.end()};
}

// By halves, so that no value is copied often.
NodeId Graph::join(std::span<const NodeId> parts) {
  if (parts.size() == 1) return parts[0];
  const NodeId left = join(parts.first(parts.size() / 2));
  return concat(left, join(parts.subspan(parts.size() / 2)));
}

void Graph::end_with(std::span<const NodeId> results) {
  const NodeId result = join(results);
  if (result + 1 != std::ssize(nodes_)) columns({0, width(result)}, result);
}

void Graph::end_with(NodeId residual, std::vector<NodeId> carried) {
  carried.insert(carried.begin(), residual);
  end_with(carried);
}

// It keeps its layers, and so can be split again.
Graph Graph::before(Cut cut) const {
  Graph part = *this;
  part.nodes_.resize(cut.next);
  std::erase_if(part.layer_cuts_, [&](Cut each) { return each.next >= cut.next; });
  std::erase_if(part.carried_, [&](NodeId id) { return id >= cut.next; });
  part.end_with(cut.residual, carried_across(cut, 0, final_cut().next));
  return part;
}

Graph Graph::between(Cut from, Cut to) const {
  Graph part;
  part.held_ = held_;
  std::vector<NodeId> taken = carried_across(from, 0, to.next);
  taken.insert(taken.begin(), from.residual);
  int64_t end = 0;
  for (const NodeId id : taken) end += width(id);
  const NodeId input = part.input(end);

  std::vector<NodeId> renamed(nodes_.size(), -1);
  int64_t first = 0;
  for (const NodeId id : taken) {
    renamed[id] = taken.size() == 1 ? input : part.columns({first, width(id)}, input);
    first += width(id);
  }
  const auto rename = [&](NodeId id) {
    // Angles depend on the position alone, so each part computes those that it reads.
    if (renamed[id] < 0 && std::holds_alternative<op::Angles>(node(id).op))
      renamed[id] = part.append(node(id).op, {});
    if (renamed[id] < 0) fail("a layer reads more than its input from earlier ones");
    return renamed[id];
  };
  for (NodeId id = from.next; id < to.next; ++id) {
    Node copy = node(id);
    if (std::holds_alternative<op::Input>(copy.op)) fail("a layer has an input of its own");
    std::ranges::transform(copy.inputs, copy.inputs.begin(), rename);
    renamed[id] = part.append(std::move(copy.op), std::move(copy.inputs));
  }
  std::vector<NodeId> yielded = carried_across(to, from.next, final_cut().next);
  std::ranges::transform(yielded, yielded.begin(), rename);
  part.end_with(rename(to.residual), std::move(yielded));
  return part;
}

std::pair<Graph, Graph> Graph::split(Cut cut) const {
  return {before(cut), between(cut, final_cut())};
}

Graph::Cut Graph::cut_before(int64_t stage) const {
  if (stage == 0) return {};
  if (stage <= layers()) return layer_cuts_.at(stage - 1);
  return stage < stages() ? head_cut_ : final_cut();
}

}  // namespace tileq
