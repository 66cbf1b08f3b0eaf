#include "ggml/outline.h"

#include <algorithm>

#include "base/error.h"
#include "ggml/checksums.h"

namespace tileq {
namespace {

class Fingerprint {
 public:
  void add(const Node& node) {
    add_numbers(node.op.index(), node.width);
    hasher_.add(node.inputs);
    add(weights_of(node.op));
    std::visit(*this, node.op);
  }
  uint64_t hash() const { return hasher_.hash(); }

  // What the ops hold besides their matrices and widths.
  void operator()(const op::Matmul& matmul) { add(matmul.bias); }
  void operator()(const op::Norm& norm) {
    add(norm.gain);
    add(norm.bias);
    add_numbers(norm.epsilon, norm.centered);
  }
  void operator()(const op::Map& map) { add_numbers(map.function, map.parameter); }
  void operator()(const op::Angles& angles) {
    hasher_.add(angles.frequencies);
    add_numbers(angles.magnitude);
  }
  void operator()(const op::Rope& rope) { add_numbers(rope.adjacent_pairs, rope.head_size); }
  void operator()(const op::Attention& attention) {
    add(attention.sinks);
    add_numbers(attention.head_size, attention.window, attention.scale, attention.soft_cap);
    if (attention.chunked || attention.temperature.weight != 0)
      add_numbers(attention.chunked, attention.temperature.weight, attention.temperature.period);
  }
  void operator()(const op::Columns& columns) { add_numbers(columns.first); }
  void operator()(const op::LatentAttention& attention) { add_numbers(attention.scale); }
  void operator()(const op::Experts& experts) { add(experts.bias); }
  void operator()(const op::Route& route) {
    add(route.bias);
    add(route.scales);
    const RoutingRule& rule = route.rule;
    if (rule == RoutingRule{}) return;
    add_numbers(rule.gating, rule.normalized, rule.scale, rule.groups, rule.groups_used);
  }
  void operator()(const op::Convolution& convolution) { add(convolution.weights); }
  void operator()(const op::DeltaRule& rule) {
    add(rule.rates);
    add(rule.bias);
    add_numbers(rule.heads.key_heads, rule.heads.key_size, rule.heads.take_turns);
  }
  void operator()(const op::GateRows& gate) { add(gate.vector); }
  void operator()(const op::Embed& embed) { add_numbers(embed.by_position); }
  void operator()(const op::Gather& gather) { hasher_.add(gather.sources); }
  void operator()(const auto& /*other*/) {}

 private:
  void add(const Tensor* tensor) {
    if (tensor == nullptr) return;
    add_numbers(tensor->format->gguf_id);
    for (const int64_t row : {int64_t{0}, tensor->rows() - 1}) hasher_.add(tensor->read(row, 1));
  }
  void add_numbers(auto... numbers) { (hasher_.add(&numbers, sizeof(numbers)), ...); }

  Hasher hasher_;
};

}  // namespace

Outline::Outline(std::span<const Node> graph) {
  if (graph.empty()) fail("the graph is empty");
  for (const Node& node : graph) {
    nodes.push_back({node, node.inputs, std::holds_alternative<op::Input>(node.op)});
    if (nodes.back().is_input) input_widths.push_back(node.width);
    if (const auto* embed = std::get_if<op::Embed>(&node.op)) {
      int64_t& most = embed->by_position ? positions : vocabulary;
      most = most == 0 ? embed->table->rows() : std::min(most, embed->table->rows());
    }
  }
}

uint64_t fingerprint(const Graph& graph) {
  Fingerprint result;
  for (const Node& node : graph.nodes()) result.add(node);
  return result.hash();
}

}  // namespace tileq
