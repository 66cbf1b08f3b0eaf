#include "models/blocks/blocks.h"

namespace tileq {
namespace {

int64_t usual_query_width(const Layer& layer) { return layer.heads * layer.head_size; }

Heads from_three_matrices(Builder& net, NodeId x, int64_t query_width, Bias need) {
  const int64_t key_width = net.layer.kv_heads * net.layer.head_size;
  const NodeId queries = net.linear("attn_q", x, query_width, need);
  const NodeId keys = net.linear("attn_k", x, key_width, need);
  return {queries, keys,
          net.layer.keys_as_values ? keys : net.linear("attn_v", x, key_width, need)};
}

Heads from_one_matrix(Builder& net, NodeId x, int64_t query_width, Bias need) {
  const int64_t key_width = net.layer.kv_heads * net.layer.head_size;
  const NodeId all = net.linear("attn_qkv", x, query_width + 2 * key_width, need);
  return {net.graph.columns({0, query_width}, all),
          net.graph.columns({query_width, key_width}, all),
          net.graph.columns({query_width + key_width, key_width}, all)};
}

}  // namespace

Heads project_heads(Builder& net, NodeId x, int64_t query_width, Bias need) {
  const auto project = net.has("attn_qkv.weight") ? from_one_matrix : from_three_matrices;
  return project(net, x, query_width, need);
}

Heads project_heads(Builder& net, NodeId x, Bias need) {
  return project_heads(net, x, usual_query_width(net.layer), need);
}

Heads project_fused_heads(Builder& net, NodeId x, Bias need) {
  if (net.has("attn_q.weight")) return project_heads(net, x, need);
  return from_one_matrix(net, x, usual_query_width(net.layer), need);
}

NodeId rotate(Builder& net, NodeId x, Pairs pairs) {
  return net.graph.rope({pairs == Pairs::kAdjacent, net.layer.head_size}, x, net.angles());
}

NodeId attention(Builder& net, const Heads& heads) {
  const Layer& layer = net.layer;
  constexpr std::string_view kSinks = "attn_sinks.weight";
  return net.attentions[layer.index] = net.graph.attention(
             {.head_size = layer.head_size,
              .window = layer.window,
              .scale = layer.attention_scale,
              .sinks = net.has(kSinks) ? net.tensor(kSinks, {layer.heads}) : nullptr,
              .chunked = layer.chunked,
              .temperature = layer.temperature},
             heads.queries, heads.keys, heads.values);
}

NodeId needed_rows(Builder& net, NodeId x) {
  if (net.layer.index < net.shape.layers - 1) return x;
  x = net.graph.output_rows(x);
  net.residual = net.graph.output_rows(net.residual);
  return x;
}

NodeId attend(Builder& net, const Heads& heads) {
  return net.linear("attn_output", needed_rows(net, attention(net, heads)), net.shape.width);
}

NodeId attend_over(Builder& net, int64_t lender, NodeId queries) {
  const NodeId x = net.graph.attention_over(net.attentions.at(lender), queries);
  return net.linear("attn_output", needed_rows(net, x), net.shape.width);
}

}  // namespace tileq
