#include "models/blocks/delta_net.h"

#include "models/blocks/blocks.h"

namespace tileq {
namespace {

struct Projections {
  NodeId mixed;  // All queries, all keys, and all values.
  NodeId gate;   // Of the output.
};

// ssm_in has, for each key head in turn, its query, its key, its values and their gates.
Projections project_by_key_head(Builder& net, NodeId x) {
  const DeltaHeads& heads = net.layer.delta;
  const int64_t key = heads.key_size;
  const int64_t values = heads.sharing() * heads.value_size;
  const int64_t piece = 2 * (key + values);
  const NodeId all = net.linear("ssm_in", x, heads.key_heads * piece);
  const auto part = [&](int64_t first, int64_t count) {
    return net.graph.columns({first, count, piece}, all);
  };
  NodeId mixed = part(0, key);
  mixed = net.graph.concat(mixed, part(key, key));
  mixed = net.graph.concat(mixed, part(2 * key, values));
  return {mixed, part(2 * key + values, values)};
}

Projections project(Builder& net, NodeId x) {
  const int64_t width = net.layer.delta.width();
  const int64_t gate_width = net.layer.delta.value_width();
  if (net.has("ssm_in.weight")) return project_by_key_head(net, x);
  if (!net.has("attn_qkv_gate.weight"))
    return {net.linear("attn_qkv", x, width), net.linear("attn_gate", x, gate_width)};
  const NodeId both = net.linear("attn_qkv_gate", x, width + gate_width);
  return {net.graph.columns({0, width}, both), net.graph.columns({width, gate_width}, both)};
}

// Of one matrix, in which `count` rows for writing and as many for forgetting take turns.
DeltaGates project_both(Builder& net, std::string_view stem, NodeId x, int64_t count) {
  const NodeId both = net.linear(stem, x, 2 * net.layer.delta.value_heads);
  return {net.graph.columns({count, count, 2 * count}, both),
          net.graph.columns({0, count, 2 * count}, both)};
}

}  // namespace

DeltaGates project_gates(Builder& net, NodeId x) {
  const int64_t heads = net.layer.delta.value_heads;
  if (net.has("ssm_beta_alpha.weight")) return project_both(net, "ssm_beta_alpha", x, heads);
  return {net.linear("ssm_alpha", x, heads), net.linear("ssm_beta", x, heads)};
}

DeltaGates project_grouped_gates(Builder& net, NodeId x) {
  return project_both(net, "ssm_ba", x, net.layer.delta.sharing());
}

NodeId delta_net(Builder& net, NodeId x, const DeltaGates& gates) {
  const DeltaHeads& heads = net.layer.delta;
  const Projections projected = project(net, x);
  const NodeId mixed = net.graph.convolution(
      {net.tensor("ssm_conv1d.weight", {net.layer.convolution_taps, heads.width()})},
      projected.mixed);
  const NodeId recalled =
      net.graph.delta_rule({heads, net.tensor("ssm_a", {heads.value_heads}),
                            net.bias("ssm_dt", heads.value_heads, Bias::kRequired)},
                           mixed, gates.forgetting, gates.writing);
  const NodeId normed = net.graph.norm({.gain = net.tensor("ssm_norm.weight", {heads.value_size}),
                                        .epsilon = static_cast<float>(net.shape.epsilon)},
                                       recalled);
  return net.linear("ssm_out", needed_rows(net, net.graph.swiglu(projected.gate, normed)),
                    net.shape.width);
}

}  // namespace tileq
