#include "models/blocks/blocks.h"

namespace tileq {
namespace {

op::Norm norm_named(Builder& net, std::string_view stem, int64_t length, Bias need) {
  const Tensor* gain = net.tensor(std::string(stem) + ".weight", {length});
  return {gain, net.bias(stem, length, need), static_cast<float>(net.shape.epsilon)};
}

}  // namespace

NodeId rms_norm(Builder& net, std::string_view stem, NodeId x) {
  return net.graph.norm(norm_named(net, stem, net.graph.width(x), Bias::kIfPresent), x);
}

NodeId head_norm(Builder& net, std::string_view stem, NodeId x) {
  return net.graph.norm(norm_named(net, stem, net.layer.head_size, Bias::kIfPresent), x);
}

NodeId bare_head_norm(Builder& net, NodeId x) {
  return net.graph.norm(
      {net.constant(net.layer.head_size, 1), nullptr, static_cast<float>(net.shape.epsilon)}, x);
}

NodeId layer_norm(Builder& net, std::string_view stem, NodeId x) {
  op::Norm norm = norm_named(net, stem, net.graph.width(x), Bias::kRequired);
  norm.centered = true;
  return net.graph.norm(norm, x);
}

}  // namespace tileq
