// Llama, Mistral and Mixtral.
#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"

namespace tileq {
namespace {

void parse_llama(const Json& json, Config& config) {
  parse_decoder(json, {}, config);
  parse_attention_bias(json, config);
  if (value_or(json, "mlp_bias", false)) config.biased.insert({"ffn_gate", "ffn_up", "ffn_down"});
}

void parse_mistral(const Json& json, Config& config) {
  parse_decoder(json, {.context = 131072, .feed_forward = 14336, .kv_heads = 8}, config);
  config.shape.window = read_window(json, 4096);
  choose_sliding_layers(json, config.shape, [](int64_t /*layer*/) { return true; });
  config.tokenizer_class.is_overruled = true;
}

void parse_mixtral(const Json& json, Config& config) {
  parse_decoder(
      json,
      {.context = 131072, .feed_forward = 14336, .kv_heads = 8, .epsilon = 1e-5, .rope_base = 1e6},
      config);
  config.shape.window = read_window(json, 0);
  config.shape.experts = read_size(json, spelling(json, "num_local_experts", "num_experts"), 8);
  config.shape.experts_used = read_size(json, "num_experts_per_tok", 2);
  config.tokenizer_class.is_overruled = true;
}

struct Llama : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"llama", parse_llama, "is_llama_config"},
            {"mistral", parse_mistral},
            {"ministral", parse_mistral},
            {"mixtral", parse_mixtral}};
  }

  Modules modules(const Layer& layer) const override {
    return joined({attention_modules({}, with_paired_rows), feed_forward_modules(layer)});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, kAllSlide);
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    read_expert_keys(keys, shape);
    read_attention_keys(keys, shape, kAllSlide);
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, heads.queries, Pairs::kAdjacent);
    heads.keys = rotate(net, heads.keys, Pairs::kAdjacent);
    net.add_to_residual(attend(net, heads));
    net.add_to_residual(feed_forward(net, rms_norm(net, "ffn_norm", net.residual)));
  }

  bool counts_as_8b(int64_t layers, int64_t /*width*/) const override {
    return layers == 32 || layers == 36;
  }

  // Four layers of Llama 3.1 8B.
  void write_speed_keys(Metadata& keys) const override {
    const Hyperparameters shape{.architecture = this,
                                .context = 131072,
                                .width = 4096,
                                .layers = 4,
                                .feed_forward = 14336,
                                .heads = 32,
                                .kv_heads = 8,
                                .head_size = 128,
                                .rope = {.base = 500000}};
    shape.write(keys);
  }
};

}  // namespace

const Architecture* llama_architecture() {
  static const Llama architecture("llama");
  return &architecture;
}

}  // namespace tileq
