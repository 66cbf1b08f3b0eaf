// Gemma 4's text model. Its global layers have larger heads, and may take their keys as values.
// The small models give each layer an input of its own, and their last layers borrow earlier ones'
// keys and values. The mixtures have experts beside the dense block.
#include "models/architectures/gemma4.h"

#include <algorithm>
#include <cmath>

#include "models/blocks/blocks.h"

namespace tileq {
namespace gemma4 {

int64_t lender_of(const Hyperparameters& shape, int64_t layer, int64_t borrowers) {
  for (int64_t lender = shape.layers - borrowers - 1; lender >= 0; --lender) {
    if (is_local(shape, lender) == is_local(shape, layer)) return lender;
  }
  fail("the last ", borrowers, " layers share keys and values, but none before them is ",
       is_local(shape, layer) ? "local" : "global");
}

namespace {

bool is_list(const Metadata& keys, const std::string& key) {
  const Value* value = keys.find(key);
  return value != nullptr && value->type() == ValueType::kArray;
}

std::vector<int64_t> read_by_layer(const Metadata& keys, const std::string& key, int64_t layers,
                                   std::optional<int64_t> fallback = {}) {
  if (!is_list(keys, key))
    return std::vector<int64_t>(layers, keys.integer(key, 1, kMaxRowWeights, fallback));
  std::vector<int64_t> sizes = keys.integers(key, layers);
  const auto fits = [](int64_t size) { return size >= 1 && size <= kMaxRowWeights; };
  if (std::ssize(sizes) != layers || !std::ranges::all_of(sizes, fits))
    fail("key ", key, " must have a size from 1 to ", kMaxRowWeights, " for each of ", layers,
         " layers");
  return sizes;
}

void make_local(const Hyperparameters& shape, const Metadata& keys, Layer& layer) {
  const int64_t size = keys.integer(shape.key(kLocalHeadKey), 1, kMaxHeadSize);
  keys.integer(shape.key(kLocalValueKey), size, size, size);
  Rope rope = gemma::local_rope(shape, keys);
  rope.unrotated = size - keys.integer(shape.key(kLocalTurnedKey), 2, size, size);
  if ((size - rope.unrotated) % 2 != 0) fail("RoPE cannot turn an odd number of a head's values");
  layer.head_size = size;
  layer.rope = rope;
}

NodeId normed_queries(Builder& net, NodeId queries) {
  return rotate(net, head_norm(net, "attn_q_norm", queries));
}

NodeId own_attention(Builder& net, NodeId x) {
  if (net.keys.find(net.shape.key(kKeysAsValuesKey)) == nullptr)
    net.layer.keys_as_values = !net.has("attn_v.weight");
  const Heads heads = project_heads(net, x);
  return attend(net, {normed_queries(net, heads.queries),
                      rotate(net, head_norm(net, "attn_k_norm", heads.keys)),
                      bare_head_norm(net, heads.values)});
}

NodeId borrowed_attention(Builder& net, NodeId x, int64_t lender) {
  const Layer& layer = net.layer;
  // Other converters keep what a checkpoint has of these, though nothing reads it.
  for (const char* name : {"attn_k.weight", "attn_v.weight"}) {
    if (net.has(name)) net.tensor(name, {net.shape.width, layer.kv_heads * layer.head_size});
  }
  if (net.has("attn_k_norm.weight")) net.tensor("attn_k_norm.weight", {layer.head_size});
  const NodeId queries = net.has("attn_qkv.weight")
                             ? project_heads(net, x).queries
                             : net.linear("attn_q", x, layer.heads * layer.head_size);
  return attend_over(net, lender, normed_queries(net, queries));
}

// The router and the experts each have a norm of their own.
NodeId experts_beside(Builder& net, NodeId dense) {
  Graph& graph = net.graph;
  const int64_t width = net.shape.width;
  const NodeId normed = graph.norm(
      {net.tensor("ffn_gate_inp.scale", {width}), nullptr, static_cast<float>(net.shape.epsilon)},
      net.residual);
  const NodeId scores =
      router_scores(net, graph.scale(1 / std::sqrt(static_cast<float>(width)), normed));
  constexpr std::string_view kScales = "ffn_down_exps.scale";
  const NodeId route =
      graph.route({.used = net.layer.experts_used,
                   .scales = net.has(kScales) ? net.tensor(kScales, {net.layer.experts}) : nullptr},
                  scores);
  const NodeId routed =
      routed_experts(net, rms_norm(net, "pre_ffw_norm_2", net.residual), route, {Function::kGeglu});
  const NodeId first = rms_norm(net, "post_ffw_norm_1", dense);
  return graph.add(first, rms_norm(net, "post_ffw_norm_2", routed));
}

struct Gemma4 : gemma::Base {
  using Base::Base;

  std::vector<ModelType> model_types() const override {
    // Some are read only beside others.
    constexpr std::string_view kIdle =
        "vocab_size_per_layer_input global_head_dim num_global_key_value_heads num_experts "
        "top_k_experts moe_intermediate_size expert_intermediate_size";
    return {{"gemma4_text", parse_text, kIdle}, {"gemma4_unified_text", parse_unified, kIdle}};
  }

  TensorNames tensor_names() const override {
    return {.before_layers = {{"embed_tokens", "token_embd"},
                              {"embed_tokens_per_layer", "per_layer_token_embd"},
                              {"per_layer_model_projection", "per_layer_model_proj"},
                              {"per_layer_projection_norm", "per_layer_proj_norm"}}};
  }

  Modules modules(const Layer& layer) const override {
    Modules dense = gemma::dense_modules(nullptr);
    if (layer.keys_as_values)
      std::erase_if(dense, [](const Module& module) { return module.gguf == "attn_v"; });
    const Modules experts = {{"router.proj", "ffn_gate_inp", widened},
                             parameter("router.scale", "ffn_gate_inp.scale"),
                             {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
                             {"experts.#.gate_up_proj", "ffn_gate_up_exps"},
                             {"experts.#.gate_proj", "ffn_gate_exps"},
                             {"experts.#.up_proj", "ffn_up_exps"},
                             {"experts.#.down_proj", "ffn_down_exps"},
                             parameter("router.per_expert_scale", "ffn_down_exps.scale"),
                             {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
                             {"post_feedforward_layernorm_2", "post_ffw_norm_2"}};
    return joined({dense,
                   layer.experts > 0 ? experts : Modules{},
                   {{"per_layer_input_gate", "inp_gate"},
                    {"per_layer_projection", "proj"},
                    {"post_per_layer_input_norm", "post_norm"},
                    parameter("layer_scalar", "layer_output_scale.weight")}});
  }

  std::vector<std::string_view> ignored_in(const Layer& layer) const override {
    if (!layer.kv_lender) return {};
    return {".k_proj.", ".v_proj.", ".k_norm."};
  }

  bool fuses_expert_gates() const override { return true; }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    Metadata usual;
    write_decoder_keys(shape, usual, gemma::kPeriod);
    std::vector<Value> pattern;  // Other engines require it.
    pattern.reserve(shape.layers);
    for (int64_t i = 0; i < shape.layers; ++i) pattern.push_back(Value::flag(is_local(shape, i)));
    usual.set(shape.key(kPatternKey), Value::array(ValueType::kBool, pattern));
    for (const auto& [key, value] : usual.entries()) {
      // A list of sizes says more than `shape` does.
      if (value.type() == ValueType::kArray || !is_list(keys, key)) keys.set(key, value);
    }
  }

  // Of a list of sizes, `shape` gets the largest.
  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    Metadata sizes = shape.own_keys_in(keys);
    const int64_t count = keys.integer(shape.key("block_count"), 1, kMaxRowWeights);
    for (const std::string& key : {shape.key(kKvHeadsKey), shape.key(kLengthKey)}) {
      if (is_list(keys, key))
        sizes.set(key, Value::u32(std::ranges::max(read_by_layer(keys, key, count))));
    }
    read_size_keys(sizes, shape);
    read_expert_keys(keys, shape);
    read_attention_keys(keys, shape, gemma::kPeriod);
  }

  std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const override {
    const auto kv_heads = read_by_layer(keys, shape.key(kKvHeadsKey), shape.layers, shape.heads);
    const auto lengths = read_by_layer(keys, shape.key(kLengthKey), shape.layers);
    const int64_t borrowers = keys.integer(shape.key(kBorrowersKey), 0, shape.layers, 0);
    std::vector<Layer> all = Architecture::layers(shape, keys);
    for (Layer& layer : all) {
      layer.attention_scale = 1;
      layer.kv_heads = kv_heads[layer.index];
      layer.keys_as_values = layer.window == 0 && keys.flag(shape.key(kKeysAsValuesKey), false);
      if (layer.window > 0) make_local(shape, keys, layer);
      if (layer.index >= shape.layers - borrowers)
        layer.kv_lender = lender_of(shape, layer.index, borrowers);
      layer.feed_forward = lengths[layer.index];
      if (layer.experts == 0) continue;
      layer.shared_feed_forward = layer.feed_forward;
      layer.feed_forward = keys.integer(shape.key(kExpertLengthKey), 1, kMaxRowWeights);
    }
    return all;
  }

  NodeId embed(Builder& net) const override {
    const NodeId x = Base::embed(net);
    const int64_t length = net.keys.integer(net.shape.key(kLayerInputKey), 0, kMaxRowWeights, 0);
    if (length > 0) prepare_layer_inputs(net, x, length);
    return x;
  }

  void add_layer(Builder& net) const override {
    const std::optional<int64_t> lender = net.layer.kv_lender;
    NodeId x = rms_norm(net, "attn_norm", net.residual);
    x = lender ? borrowed_attention(net, x, *lender) : own_attention(net, x);
    net.add_to_residual(rms_norm(net, "post_attention_norm", x));

    x = gelu_gated_feed_forward(net, rms_norm(net, "ffn_norm", net.residual));
    if (net.layer.experts > 0) x = experts_beside(net, x);
    net.add_to_residual(rms_norm(net, "post_ffw_norm", x));

    if (!net.layer_inputs.empty())
      net.add_to_residual(rms_norm(net, "post_norm", gated_layer_input(net, net.residual)));
    if (constexpr std::string_view kScale = "layer_output_scale.weight"; net.has(kScale))
      net.residual = net.graph.scale(finite_vector(net.tensor(kScale, {1}))[0], net.residual);
  }

  Role role_of(std::string_view tensor) const override {
    return tensor == "per_layer_token_embd.weight" ? Role::kEmbeddings : Base::role_of(tensor);
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_factors") || tensor.ends_with(".bias");
  }
};

}  // namespace
}  // namespace gemma4

const Architecture* gemma4_architecture() {
  static const gemma4::Gemma4 architecture("gemma4");
  return &architecture;
}

}  // namespace tileq
