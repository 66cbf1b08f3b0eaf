// Dense Qwen 3: each head of the queries and keys has a norm.
#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"

namespace tileq {
namespace {

void parse_qwen3(const Json& json, Config& config) {
  parse_decoder(json, {.context = 32768, .feed_forward = 22016, .kv_heads = 32, .head_size = 128},
                config);
  parse_attention_bias(json, config);
  config.shape.window = read_switched_window(json);
  const auto first = value_or<int64_t>(json, "max_window_layers", 28);
  choose_sliding_layers(json, config.shape, [&](int64_t layer) { return layer >= first; });
  config.tokenizer_class.fallback = "Qwen2Tokenizer";
}

struct Qwen3 : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override { return {{"qwen3", parse_qwen3}}; }

  Modules modules(const Layer& layer) const override {
    return joined({attention_modules(head_norm_modules()), feed_forward_modules(layer)});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, kNoneSlides);
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    read_attention_keys(keys, shape, kNoneSlides);
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, head_norm(net, "attn_q_norm", heads.queries));
    heads.keys = rotate(net, head_norm(net, "attn_k_norm", heads.keys));
    net.add_to_residual(attend(net, heads));
    net.add_to_residual(feed_forward(net, rms_norm(net, "ffn_norm", net.residual)));
  }

  // The 4B model has as many layers.
  bool counts_as_8b(int64_t layers, int64_t width) const override {
    return layers == 36 && width != 2560;
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_") || tensor.ends_with("attn_output.bias");
  }
};

}  // namespace

const Architecture* qwen3_architecture() {
  static const Qwen3 architecture("qwen3");
  return &architecture;
}

}  // namespace tileq
