#include "models/blocks/blocks.h"

namespace tileq {
namespace {

NodeId project_down(Builder& net, NodeId hidden) {
  return net.linear("ffn_down", hidden, net.shape.width);
}

NodeId swiglu_block(Builder& net, NodeId x, int64_t length, const std::string& suffix) {
  const NodeId up = net.linear("ffn_up" + suffix, x, length);
  const NodeId gate = net.linear("ffn_gate" + suffix, x, length);
  return net.linear("ffn_down" + suffix, net.graph.swiglu(gate, up), net.shape.width);
}

}  // namespace

NodeId feed_forward(Builder& net, NodeId x, Bias routing_bias) {
  if (net.layer.experts == 0) return swiglu_block(net, x, net.layer.feed_forward, "");
  const NodeId routed = routed_experts(net, x, choose_experts(net, x, routing_bias));
  return net.layer.shared_feed_forward == 0 ? routed
                                            : net.graph.add(routed, shared_experts(net, x));
}

NodeId shared_experts(Builder& net, NodeId x) {
  return swiglu_block(net, x, net.layer.shared_feed_forward, "_shexp");
}

NodeId fused_feed_forward(Builder& net, NodeId x) {
  const int64_t length = net.layer.feed_forward;
  const NodeId both = net.linear("ffn_up", x, 2 * length);
  const NodeId gate = net.graph.columns({0, length}, both);
  return project_down(net, net.graph.swiglu(gate, net.graph.columns({length, length}, both)));
}

NodeId gelu_gated_feed_forward(Builder& net, NodeId x) {
  const Layer& layer = net.layer;
  const int64_t length = layer.experts > 0 ? layer.shared_feed_forward : layer.feed_forward;
  const NodeId up = net.linear("ffn_up", x, length);
  const NodeId gate = net.linear("ffn_gate", x, length);
  return project_down(net, net.graph.multiply(net.graph.gelu(gate), up));
}

NodeId plain_feed_forward(Builder& net, NodeId x) {
  return project_down(net, net.graph.gelu(net.linear("ffn_up", x, net.layer.feed_forward)));
}

}  // namespace tileq
