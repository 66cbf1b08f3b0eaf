// GPT-2: learned positions, layer norms, and no gate.
#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"

namespace tileq {
namespace {

constexpr std::string_view kEpsilonKey = "attention.layer_norm_epsilon";

void parse_gpt2(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  expect_uniform_layers(json);
  shape.context = read_size(json, spelling(json, "n_positions", "max_position_embeddings"), 1024);
  shape.width = read_size(json, spelling(json, "n_embd", "hidden_size"), 768);
  shape.layers = read_size(json, spelling(json, "n_layer", "num_hidden_layers"), 12);
  shape.feed_forward = read_size(json, "n_inner", 4 * shape.width);
  shape.heads = shape.kv_heads =
      read_size(json, spelling(json, "n_head", "num_attention_heads"), 12);
  shape.head_size = shape.width / shape.heads;
  shape.epsilon = read_epsilon(json, "layer_norm_epsilon", 1e-5);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", true);
  config.biased = {"attn_norm", "attn_qkv", "attn_output", "ffn_norm",
                   "ffn_up",    "ffn_down", "output_norm"};
  config.tokenizer_class.fallback = "GPT2Tokenizer";
  expect_name(json, "activation_function", kTanhGeluNames);
  expect_flag(json, "scale_attn_weights", true);
  if (shape.layers > 1) expect_flag(json, "scale_attn_by_inverse_layer_idx", false);
}

struct Gpt2 : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"gpt2", parse_gpt2,
             "n_ctx summary_type summary_use_proj summary_proj_to_labels reorder_and_upcast_attn"}};
  }

  TensorNames tensor_names() const override {
    return {.roots = {"transformer.", "model."},
            .layers = "h.",
            .before_layers = {{"wte", "token_embd"}, {"wpe", "position_embd", widened}},
            .after_layers = {{"ln_f", "output_norm"}, {"lm_head", "output"}},
            .ignored = {".attn.bias", ".attn.masked_bias"}};
  }

  Modules modules(const Layer& /*layer*/) const override {
    return {{"ln_1", "attn_norm"},
            {.source = "attn.c_attn", .gguf = "attn_qkv", .transposed = true},
            {.source = "attn.c_proj", .gguf = "attn_output", .transposed = true},
            {"ln_2", "ffn_norm"},
            {.source = "mlp.c_fc", .gguf = "ffn_up", .transposed = true},
            {.source = "mlp.c_proj", .gguf = "ffn_down", .transposed = true}};
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_size_keys(shape, keys);
    keys.set(shape.key("attention.head_count"), Value::u32(shape.heads));
    keys.set(shape.key(kEpsilonKey), Value::f32(shape.epsilon));
    if (!shape.causal) keys.set(shape.key("attention.causal"), Value::flag(false));
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    shape.epsilon = keys.positive_real(shape.key(kEpsilonKey));
  }

  std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const override {
    std::vector<Layer> all = Architecture::layers(shape, keys);
    for (Layer& layer : all) layer.rope.reset();
    return all;
  }

  NodeId embed(Builder& net) const override {
    const NodeId tokens = token_embeddings(net);
    return net.graph.add(tokens, position_embeddings(net));
  }

  void add_layer(Builder& net) const override {
    const Heads heads = project_fused_heads(net, layer_norm(net, "attn_norm", net.residual));
    net.add_to_residual(attend(net, heads));
    net.add_to_residual(plain_feed_forward(net, layer_norm(net, "ffn_norm", net.residual)));
  }

  NodeId logits(Builder& net) const override {
    return output_logits(net, layer_norm(net, "output_norm", net.residual));
  }

  bool runs_in(Engine engine, const Metadata& /*keys*/) const override {
    return engine != Engine::kIk;  // It aborts.
  }
};

}  // namespace

const Architecture* gpt2_architecture() {
  static const Gpt2 architecture("gpt2");
  return &architecture;
}

}  // namespace tileq
