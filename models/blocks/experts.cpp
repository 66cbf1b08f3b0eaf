#include "base/error.h"
#include "models/blocks/blocks.h"

namespace tileq {
namespace {

NodeId product(Builder& net, const std::string& stem, NodeId x, NodeId route, int64_t columns,
               int64_t rows) {
  const int64_t experts = net.layer.experts;
  const std::string bias = stem + ".bias";
  return net.experts({net.tensor(stem + ".weight", {columns, rows, experts}),
                      net.has(bias) ? net.tensor(bias, {rows, experts}) : nullptr},
                     x, route);
}

NodeId gated(Builder& net, NodeId x, NodeId route, op::Map gate) {
  const int64_t width = net.shape.width;
  const int64_t length = net.layer.feed_forward;
  if (!net.has("ffn_gate_up_exps.weight")) {
    const NodeId up = product(net, "ffn_up_exps", x, route, width, length);
    return net.graph.map(gate, product(net, "ffn_gate_exps", x, route, width, length), up);
  }
  const NodeId both = product(net, "ffn_gate_up_exps", x, route, width, 2 * length);
  const NodeId up = net.graph.columns({length, length, 2 * length}, both);
  return net.graph.map(gate, net.graph.columns({0, length, 2 * length}, both), up);
}

}  // namespace

NodeId router_scores(Builder& net, NodeId x) {
  const int64_t experts = net.layer.experts;
  return net.matmul({.matrix = net.tensor("ffn_gate_inp.weight", {net.shape.width, experts}),
                     .bias = net.bias("ffn_gate_inp", experts, Bias::kIfPresent),
                     .sensitive = true},
                    x);
}

NodeId choose_experts(Builder& net, NodeId x, Bias need) {
  const Layer& layer = net.layer;
  const NodeId scores = router_scores(net, x);
  return net.graph.route(
      {layer.experts_used, layer.routing, net.bias("exp_probs_b", layer.experts, need)}, scores);
}

NodeId routed_experts(Builder& net, NodeId x, NodeId route, op::Map gate) {
  if (net.has("ffn_gate.0.weight")) {
    fail(
        "each expert has tensors of its own, as in GGUF files from before April 2024; convert "
        "the model again");
  }
  const NodeId hidden = gated(net, x, route, gate);
  return net.graph.blend(
      product(net, "ffn_down_exps", hidden, route, net.layer.feed_forward, net.shape.width), route);
}

NodeId input_weighted_experts(Builder& net, NodeId x, NodeId route) {
  Graph& graph = net.graph;
  const int64_t width = net.shape.width;
  const int64_t used = net.layer.experts_used;
  if (used * width > kMaxRowWeights)
    fail(used, " experts' inputs of ", width, " are above the limit of ", kMaxRowWeights);
  std::vector<int32_t> columns(used * width);
  std::vector<int32_t> weights(used * width);
  for (int64_t i = 0; i < used * width; ++i) {
    columns[i] = static_cast<int32_t>(i % width);
    weights[i] = static_cast<int32_t>(used + i / width);
  }
  const NodeId copies = used == 1 ? x : graph.gather(std::move(columns), x);
  const NodeId inputs = graph.multiply(copies, graph.gather(std::move(weights), route));
  const NodeId hidden = gated(net, inputs, route, {Function::kSwiglu});
  const NodeId all = product(net, "ffn_down_exps", hidden, route, net.layer.feed_forward, width);
  NodeId sum = used == 1 ? all : graph.columns({0, width}, all);
  for (int64_t i = 1; i < used; ++i) sum = graph.add(sum, graph.columns({i * width, width}, all));
  return sum;
}

}  // namespace tileq
