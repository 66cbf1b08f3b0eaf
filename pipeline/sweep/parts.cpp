#include "pipeline/sweep/parts.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "pipeline/sweep/expert_groups.h"

namespace tileq {
namespace {

// They depend on the position alone, so each part computes those that it reads.
bool is_recomputed(const Node& node) {
  return std::holds_alternative<op::Angles>(node.op) ||
         std::holds_alternative<op::EveryExpert>(node.op);
}

// A route comes in as plain numbers.
NodeId add_input(Graph& graph, const Shape& shape) {
  const NodeId input = graph.input(shape.width);
  if (shape.experts == 0) return input;
  const int64_t used = shape.experts_used();
  const NodeId indices = graph.columns({0, used}, input);
  return graph.given_route({shape.experts}, indices, graph.columns({used, used}, input));
}

}  // namespace

GraphParts::GraphParts(const Graph& graph, const Fits& fits, Mixtures mixtures)
    : graph_(graph), last_readers_(graph.nodes().size(), -1) {
  for (NodeId id = 0; id < std::ssize(last_readers_); ++id) {
    for (const NodeId input : graph.node(id).inputs) last_readers_[input] = id;
  }
  for (int64_t stage = 0; stage < graph.stages(); ++stage) add_stage(stage, fits, mixtures);
}

void GraphParts::add_stage(int64_t stage, const Fits& fits, Mixtures mixtures) {
  std::vector<NodeId> nodes;
  for (NodeId id = graph_.stage_start(stage); id < graph_.stage_start(stage + 1); ++id) {
    if (!is_recomputed(graph_.node(id))) nodes.push_back(id);
  }
  GraphPart whole = plain_part(stage, nodes);
  std::optional<MixtureNodes> mixture = find_mixture(graph_, nodes);
  if (!mixture || (mixtures == Mixtures::kWholeIfTheyFit && fits(whole))) {
    parts_.push_back(std::move(whole));
    return;
  }
  ExpertGroups& groups = mixture->groups;
  groups.size = groups.experts;
  while (groups.size > 1 && !fits(expert_group(graph_, stage, *mixture, 0)))
    groups.size = even_part(groups.experts, groups.size - 1);

  parts_.push_back(plain_part(stage, mixture->before));
  for (int64_t first = 0; first < groups.experts; first += groups.size)
    parts_.push_back(expert_group(graph_, stage, *mixture, first));
  GraphPart& blend = parts_.emplace_back(plain_part(stage, mixture->after));
  blend.kind = GraphPart::Kind::kBlend;
  blend.groups = groups;
}

GraphPart GraphParts::plain_part(int64_t stage, const std::vector<NodeId>& nodes) const {
  GraphPart part{stage};
  std::map<NodeId, NodeId> renamed;
  for (const NodeId id : nodes) {
    Node node = graph_.node(id);
    for (NodeId& input : node.inputs) {
      const Node& source = graph_.node(input);
      if (!renamed.contains(input) && is_recomputed(source))
        renamed[input] = part.graph.append(source.op, {});
      if (!renamed.contains(input)) {
        renamed[input] = add_input(part.graph, source);
        part.takes.push_back({input, source.width});
        part.takes_outputs = source.outputs_only;
      }
      input = renamed[input];
    }
    const Tensor* weights = weights_of(node.op);
    if (weights != nullptr &&
        std::ranges::count(part.weights, weights, &GraphPart::Weights::whole) == 0)
      part.weights.push_back({weights, weights});
    if (std::holds_alternative<op::Watch>(node.op)) part.watches.push_back(id);
    renamed[id] = part.graph.append(std::move(node.op), std::move(node.inputs));
  }

  const NodeId end = graph_.stage_start(stage + 1);
  std::set<NodeId> read_elsewhere;
  for (NodeId id = graph_.stage_start(stage); id < end; ++id) {
    const std::vector<NodeId>& inputs = graph_.node(id).inputs;
    if (!std::ranges::binary_search(nodes, id)) read_elsewhere.insert(inputs.begin(), inputs.end());
  }
  std::vector<NodeId> results;
  for (const NodeId id : nodes) {
    if (last_readers_[id] < end && !read_elsewhere.contains(id)) continue;
    part.yields.push_back({id, graph_.width(id)});
    results.push_back(renamed[id]);
  }
  if (!results.empty()) part.graph.end_with(results);
  return part;
}

std::span<const GraphPart> GraphParts::of_stage(int64_t stage) const {
  // Clang 14 cannot compile the subrange that equal_range returns.
  return {std::ranges::lower_bound(parts_, stage, {}, &GraphPart::stage),
          std::ranges::upper_bound(parts_, stage, {}, &GraphPart::stage)};
}

bool GraphParts::is_needed_from(int64_t stage, NodeId id) const {
  return id >= 0 && id < std::ssize(last_readers_) &&
         last_readers_[id] >= graph_.stage_start(stage);
}

std::vector<NodeId> GraphParts::entering(int64_t stage) const {
  std::vector<NodeId> ids;
  for (NodeId id = 0; id < graph_.stage_start(stage); ++id) {
    if (is_needed_from(stage, id) && !is_recomputed(graph_.node(id))) ids.push_back(id);
  }
  return ids;
}

int64_t GraphParts::most_values() const {
  int64_t most = 0;
  for (int64_t stage = 0; stage < graph_.stages(); ++stage) {
    int64_t values = 0;
    for (const NodeId id : entering(stage)) values += graph_.width(id);
    for (const GraphPart& part : of_stage(stage)) {
      for (const GraphPart::Value& value : part.yields)
        values += part.first_expert == 0 ? graph_.width(value.id) : 0;
    }
    most = std::max(most, values);
  }
  return most;
}

}  // namespace tileq
