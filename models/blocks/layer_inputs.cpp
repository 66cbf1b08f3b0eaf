// Per-layer inputs: an embedding of each token for each layer, besides the one that starts the
// residual.
#include <cmath>
#include <numbers>

#include "models/blocks/blocks.h"

namespace tileq {

void prepare_layer_inputs(Builder& net, NodeId embeddings, int64_t length) {
  Graph& graph = net.graph;
  const int64_t all = net.shape.layers * length;
  const NodeId rows =
      graph.embed({net.tensor("per_layer_token_embd.weight", {all, net.vocabulary()})});
  const NodeId looked_up = graph.scale(std::sqrt(static_cast<float>(length)), rows);
  const NodeId projected = graph.scale(1 / std::sqrt(static_cast<float>(net.shape.width)),
                                       net.linear("per_layer_model_proj", embeddings, all));
  const NodeId normed = graph.norm({net.tensor("per_layer_proj_norm.weight", {length}), nullptr,
                                    static_cast<float>(net.shape.epsilon)},
                                   projected);
  const NodeId both = graph.scale(1 / std::numbers::sqrt2_v<float>, graph.add(looked_up, normed));
  // Apart, so that a stage takes only its own, and is rid of it afterwards.
  for (int64_t first = 0; first < all; first += length)
    graph.carry(net.layer_inputs.emplace_back(graph.columns({first, length}, both)));
}

NodeId gated_layer_input(Builder& net, NodeId x) {
  Graph& graph = net.graph;
  NodeId input = net.layer_inputs.at(net.layer.index);
  if (graph.node(x).outputs_only) input = graph.output_rows(input);
  const NodeId gate = graph.gelu(net.linear("inp_gate", x, graph.width(input)));
  return net.linear("proj", graph.multiply(gate, input), net.shape.width);
}

}  // namespace tileq
