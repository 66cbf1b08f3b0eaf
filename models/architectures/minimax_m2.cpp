// MiniMax-M2: sigmoid routing in every layer, and norms over all of the queries and of the keys.
#include <algorithm>

#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"

namespace tileq {
namespace {

constexpr std::string_view kGatingKey = "expert_gating_func";
constexpr int kSigmoid = static_cast<int>(Gating::kSigmoid);

// The published configs state these, though transformers does not read them.
void expect_published_design(const Json& json) {
  expect_flag(json, "use_qk_norm", true);
  expect_name(json, "qk_norm_type", "per_layer");
  expect_flag(json, "use_routing_bias", true);
  expect_name(json, "scoring_func", "sigmoid");
  expect_number(json, "shared_intermediate_size", 0);
  for (const char* part : {"full_attention", "linear_attention", "mlp"})
    expect_number(json, concat("layernorm_", part, "_beta"), 1);
  const auto types = value_or<std::vector<int64_t>>(json, "attn_type_list", {});
  if (std::ranges::count(types, 1) != std::ssize(types))
    fail("'attn_type_list' has layers without full attention, which is not supported");
  if (!member(json, "sliding_window").is_null()) fail("'sliding_window' is not supported");
}

void parse_minimax_m2(const Json& json, Config& config) {
  const int64_t head_size = read_size(json, "head_dim", 128);
  const int64_t rotated = read_size(json, "rotary_dim", head_size);
  parse_decoder(json,
                {.context = 196608,
                 .width = 3072,
                 .layers = 62,
                 .feed_forward = 1536,
                 .heads = 48,
                 .kv_heads = 8,
                 .head_size = head_size,
                 .rope_base = 5e6},
                config, static_cast<double>(rotated) / static_cast<double>(head_size));
  expect_published_design(json);
  config.tokenizer_class.is_overruled = true;
  Hyperparameters& shape = config.shape;
  shape.experts = read_size(json, spelling(json, "num_local_experts", "num_experts"), 256);
  shape.experts_used = read_size(json, "num_experts_per_tok", 8);
}

struct MinimaxM2 : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"minimax_m2", parse_minimax_m2,
             "mlp_intermediate_size shared_moe_mode use_mtp num_mtp_modules "
             "mtp_transformer_layers"}};
  }

  Modules modules(const Layer& layer) const override {
    return joined({attention_modules(head_norm_modules()), feed_forward_modules(layer)});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, kNoneSlides);
    keys.set(shape.key(kExpertLengthKey), Value::u32(shape.feed_forward));
    keys.set(shape.key(kGatingKey), Value::u32(kSigmoid));
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    read_expert_keys(keys, shape);
    shape.routing.gating =
        static_cast<Gating>(keys.integer(shape.key(kGatingKey), 1, kSigmoid, kSigmoid));
    read_attention_keys(keys, shape, kNoneSlides);
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, rms_norm(net, "attn_q_norm", heads.queries));
    heads.keys = rotate(net, rms_norm(net, "attn_k_norm", heads.keys));
    net.add_to_residual(attend(net, heads));
    const NodeId x = rms_norm(net, "ffn_norm", net.residual);
    net.add_to_residual(feed_forward(net, x, Bias::kRequired));
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_");
  }
};

}  // namespace

const Architecture* minimax_m2_architecture() {
  static const MinimaxM2 architecture("minimax-m2");
  return &architecture;
}

}  // namespace tileq
