// Qwen 3 with experts in every layer.
#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"

namespace tileq {
namespace {

int64_t layers_with_experts(const Json& json, int64_t layers) {
  const auto dense = value_or<std::vector<int64_t>>(json, "mlp_only_layers", {});
  const std::set<int64_t> skipped(dense.begin(), dense.end());
  const int64_t step = read_size(json, "decoder_sparse_step", 1);
  int64_t count = 0;
  for (int64_t layer = step - 1; layer < layers; layer += step) count += !skipped.contains(layer);
  return count;
}

void parse_qwen3_moe(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  parse_decoder(
      json, {.context = 32768, .width = 2048, .layers = 24, .feed_forward = 6144, .kv_heads = 4},
      config);
  shape.window = read_switched_window(json);
  config.tokenizer_class.fallback = "Qwen2Tokenizer";
  parse_attention_bias(json, config);
  const std::string experts_key = spelling(json, "num_experts", "num_local_experts");
  const int64_t sparse =
      member(json, experts_key) == 0 ? 0 : layers_with_experts(json, shape.layers);
  if (sparse == 0) {
    shape.architecture = &architecture_named("qwen3");
    return;
  }
  shape.experts = read_size(json, experts_key, 128);
  shape.experts_used = read_size(json, "num_experts_per_tok", 8);
  shape.feed_forward = read_size(json, "moe_intermediate_size", 768);
  // GGUF has no keys for these.
  if (sparse < shape.layers) {
    fail("'mlp_only_layers' and 'decoder_sparse_step' leave experts in only ", sparse, " of ",
         shape.layers, " layers, which is not supported");
  }
  if (!value_or(json, "norm_topk_prob", false) && shape.experts_used < shape.experts) {
    fail("'norm_topk_prob' must be true");
  }
}

struct Qwen3Moe : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"qwen3_moe", parse_qwen3_moe, "num_experts"}};
  }

  Modules modules(const Layer& layer) const override {
    return joined({attention_modules(head_norm_modules()), feed_forward_modules(layer)});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_size_keys(shape, keys);
    if (shape.experts > 0) {
      // The peers require a dense length even where no layer is dense.
      keys.set(shape.key("feed_forward_length"),
               Value::u32(shape.feed_forward * shape.experts_used));
      keys.set(shape.key(kExpertLengthKey), Value::u32(shape.feed_forward));
    }
    write_head_keys(shape, keys);
    write_window_keys(shape, keys, kNoneSlides);
    write_rope_keys(shape, keys);
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_expert_keys(keys, shape);
    read_size_keys(keys, shape, shape.experts > 0 ? kExpertLengthKey : "feed_forward_length");
    read_attention_keys(keys, shape, kNoneSlides);
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, head_norm(net, "attn_q_norm", heads.queries));
    heads.keys = rotate(net, head_norm(net, "attn_k_norm", heads.keys));
    net.add_to_residual(attend(net, heads));
    net.add_to_residual(feed_forward(net, rms_norm(net, "ffn_norm", net.residual)));
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_") || tensor.ends_with("attn_output.bias");
  }

  // Two layers of Qwen3-30B-A3B.
  void write_speed_keys(Metadata& keys) const override {
    const Hyperparameters shape{.architecture = this,
                                .context = 40960,
                                .width = 2048,
                                .layers = 2,
                                .feed_forward = 768,
                                .heads = 32,
                                .kv_heads = 4,
                                .head_size = 128,
                                .rope = {.base = 1000000},
                                .experts = 128,
                                .experts_used = 8};
    shape.write(keys);
  }
};

}  // namespace

const Architecture* qwen3moe_architecture() {
  static const Qwen3Moe architecture("qwen3moe");
  return &architecture;
}

}  // namespace tileq
