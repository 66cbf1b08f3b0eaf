#include "models/blocks/blocks.h"

namespace tileq {

NodeId token_embeddings(Builder& net) {
  return net.graph.embed({net.tensor("token_embd.weight", {net.shape.width, net.vocabulary()})});
}

NodeId position_embeddings(Builder& net) {
  return net.graph.embed(
      {.table = net.tensor("position_embd.weight", {net.shape.width, net.shape.context}),
       .by_position = true});
}

NodeId output_logits(Builder& net, NodeId x) {
  net.graph.end_layers(x);
  const Tensor* matrix =
      net.tensor(net.has("output.weight") ? "output.weight" : "token_embd.weight",
                 {net.shape.width, net.vocabulary()});
  const Tensor* bias = net.bias("output", net.vocabulary(), Bias::kIfPresent);
  return net.matmul({.matrix = matrix, .bias = bias, .sensitive = true}, x);
}

}  // namespace tileq
