#include "models/blocks/blocks.h"

namespace tileq {
namespace {

NodeId project_down(Builder& net, NodeId hidden) {
  return net.linear("ffn_down", hidden, net.shape.width);
}

}  // namespace

NodeId feed_forward(Builder& net, NodeId x) {
  if (net.layer.experts > 0) return routed_experts(net, x, route_by_softmax(net, x));
  const NodeId up = net.linear("ffn_up", x, net.layer.feed_forward);
  const NodeId gate = net.linear("ffn_gate", x, net.layer.feed_forward);
  return project_down(net, net.graph.swiglu(gate, up));
}

NodeId fused_feed_forward(Builder& net, NodeId x) {
  const int64_t length = net.layer.feed_forward;
  const NodeId both = net.linear("ffn_up", x, 2 * length);
  const NodeId gate = net.graph.columns({0, length}, both);
  return project_down(net, net.graph.swiglu(gate, net.graph.columns({length, length}, both)));
}

NodeId gelu_gated_feed_forward(Builder& net, NodeId x) {
  const NodeId up = net.linear("ffn_up", x, net.layer.feed_forward);
  const NodeId gate = net.linear("ffn_gate", x, net.layer.feed_forward);
  return project_down(net, net.graph.multiply(net.graph.gelu(gate), up));
}

NodeId plain_feed_forward(Builder& net, NodeId x) {
  return project_down(net, net.graph.gelu(net.linear("ffn_up", x, net.layer.feed_forward)));
}

}  // namespace tileq
