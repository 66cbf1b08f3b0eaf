#include "base/error.h"
#include "models/blocks/blocks.h"

namespace tileq {

NodeId route_by_softmax(Builder& net, NodeId x) {
  const Tensor* router = net.tensor("ffn_gate_inp.weight", {net.shape.width, net.layer.experts});
  return net.graph.route({net.layer.experts_used},
                         net.matmul({.matrix = router, .sensitive = true}, x));
}

NodeId routed_experts(Builder& net, NodeId x, NodeId route) {
  if (net.has("ffn_gate.0.weight")) {
    fail(
        "each expert has tensors of its own, as in GGUF files from before April 2024; convert "
        "the model again");
  }
  const auto product = [&](const char* name, NodeId input, int64_t columns, int64_t rows) {
    return net.experts(net.tensor(name, {columns, rows, net.layer.experts}), input, route);
  };
  const int64_t width = net.shape.width;
  const int64_t length = net.layer.feed_forward;
  const NodeId up = product("ffn_up_exps.weight", x, width, length);
  const NodeId gate = product("ffn_gate_exps.weight", x, width, length);
  const NodeId hidden = net.graph.swiglu(gate, up);
  return net.graph.blend(product("ffn_down_exps.weight", hidden, length, width), route);
}

}  // namespace tileq
