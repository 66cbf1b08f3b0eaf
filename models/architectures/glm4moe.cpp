// GLM-4.5 to 4.7: DeepSeek-V3's mixture, RoPE on half of each head, and a prediction layer.
#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/mixture_config.h"
#include "models/mixture.h"

namespace tileq {
namespace {

// Other engines go by the tensors. This lets a checkpoint's be checked against its config.
constexpr std::string_view kHeadNormsKey = "attention.use_qk_norm";

void parse_glm4_moe(const Json& json, Config& config) {
  parse_decoder(json,
                {.context = 131072,
                 .layers = 46,
                 .feed_forward = 10944,
                 .heads = 96,
                 .kv_heads = 8,
                 .epsilon = 1e-5},
                config, 0.5);
  parse_grouped_mixture(json, {.experts = 128, .feed_forward = 1408, .dense_layers = 1}, config);
  if (value_or(json, "attention_bias", false)) config.biased = {"attn_q", "attn_k", "attn_v"};
  config.tokenizer_class.is_overruled = true;
  config.set(kHeadNormsKey, Value::flag(value_or(json, "use_qk_norm", false)));
}

struct Glm4Moe : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override { return {{"glm4_moe", parse_glm4_moe}}; }

  TensorNames tensor_names() const override {
    return {.prediction = {{"eh_proj", "nextn.eh_proj"},
                           {"embed_tokens", "nextn.embed_tokens"},
                           {"enorm", "nextn.enorm"},
                           {"hnorm", "nextn.hnorm"},
                           {"shared_head.head", "nextn.shared_head_head"},
                           {"shared_head.norm", "nextn.shared_head_norm"}}};
  }

  Modules modules(const Layer& layer) const override {
    return joined({attention_modules(head_norm_modules()),
                   feed_forward_modules(layer, "post_attention_norm")});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, kNoneSlides);
    write_mixture_keys(shape, keys);
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    read_mixture_keys(keys, shape, Gating::kSigmoid);
    read_attention_keys(keys, shape, kNoneSlides);
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    if (net.keys.flag(net.shape.key(kHeadNormsKey), net.has("attn_q_norm.weight"))) {
      heads.queries = head_norm(net, "attn_q_norm", heads.queries);
      heads.keys = head_norm(net, "attn_k_norm", heads.keys);
    }
    heads.queries = rotate(net, heads.queries);
    heads.keys = rotate(net, heads.keys);
    net.add_to_residual(attend(net, heads));
    const NodeId x = rms_norm(net, "post_attention_norm", net.residual);
    net.add_to_residual(feed_forward(net, x, Bias::kRequired));
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_");
  }
};

}  // namespace

const Architecture* glm4moe_architecture() {
  static const Glm4Moe architecture("glm4moe");
  return &architecture;
}

}  // namespace tileq
