// gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a
// clamped SwiGLU.
#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"

namespace tileq {
namespace {

constexpr int64_t kEveryOther = 2;  // Of the global layers.
constexpr double kLimit = 7;        // Of the SwiGLU's clamp.
constexpr std::string_view kLimitKey = "swiglu_limit";

// Without settings, transformers takes the published models'.
Json with_usual_rope(Json json) {
  if (member(json, "rope_parameters").is_null() && member(json, "rope_scaling").is_null()) {
    json["rope_parameters"] = {{"rope_type", "yarn"},
                               {"factor", 32},
                               {"truncate", false},
                               {"original_max_position_embeddings", 4096}};
  }
  return json;
}

void parse_alternating_windows(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.window = read_window(json, 128);
  choose_sliding_layers(json, shape,
                        [](int64_t layer) { return slides_by_period(layer, kEveryOther); });
  if (shape.window == 0) shape.window = kMaxRowWeights;  // Other engines require one.
  if (shape.window != kMaxRowWeights && !has_period(shape, kEveryOther)) {
    config.warnings.emplace_back(
        "ik_llama.cpp gives the window to every other layer, so its results will differ");
  }
}

void parse_gpt_oss(const Json& json, Config& config) {
  parse_decoder(with_usual_rope(json),
                {.context = 131072,
                 .width = 2880,
                 .layers = 36,
                 .feed_forward = 2880,
                 .heads = 64,
                 .kv_heads = 8,
                 .head_size = 64,
                 .epsilon = 1e-5,
                 .rope_base = 150000},
                config);
  parse_alternating_windows(json, config);
  Hyperparameters& shape = config.shape;
  shape.experts = read_size(json, spelling(json, "num_local_experts", "num_experts"), 128);
  shape.experts_used = read_size(json, "num_experts_per_tok", 4);
  config.biased = {"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};
  if (value_or(json, "attention_bias", true))
    config.biased.insert({"attn_q", "attn_k", "attn_v", "attn_output"});
  expect_number(json, "swiglu_alpha", 1.702);
  if (const double limit = read_positive(json, "swiglu_limit", kLimit); limit != kLimit) {
    config.set(kLimitKey, Value::f32(limit));
    config.warnings.push_back(concat("other engines take 'swiglu_limit' to be ", kLimit,
                                     ", so their results will differ"));
  }
}

// The gate's rows and the up projection's take turns.
template <int kFirst>
Tensor every_other_row(const Tensor& tensor, const Layer& layer) {
  return with_rows(tensor, first_half(tensor, layer).rows(),
                   [](int64_t row) { return 2 * row + kFirst; });
}

struct GptOss : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"gpt_oss", parse_gpt_oss, "initial_context_length"}};
  }

  Modules modules(const Layer& /*layer*/) const override {
    return joined({attention_modules({parameter("self_attn.sinks", "attn_sinks.weight")}),
                   {{"post_attention_layernorm", "post_attention_norm"},
                    {"mlp.router", "ffn_gate_inp", widened},
                    {"mlp.experts.#.gate_up_proj", "ffn_gate_exps", every_other_row<0>, true},
                    {"mlp.experts.#.gate_up_proj", "ffn_up_exps", every_other_row<1>, true},
                    {"mlp.experts.#.down_proj", "ffn_down_exps", nullptr, true}}});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, kEveryOther);
    keys.set(shape.key(kExpertLengthKey), Value::u32(shape.feed_forward));
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape, kExpertLengthKey);
    read_expert_keys(keys, shape);
    read_attention_keys(keys, shape, kEveryOther);
  }

  void add_layer(Builder& net) const override {
    net.tensor("attn_sinks.weight", {net.layer.heads});  // Attention would do without.
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, heads.queries);
    heads.keys = rotate(net, heads.keys);
    net.add_to_residual(attend(net, heads));
    const NodeId x = rms_norm(net, "post_attention_norm", net.residual);
    const auto limit = static_cast<float>(net.keys.positive_real(net.shape.key(kLimitKey), kLimit));
    net.add_to_residual(
        routed_experts(net, x, choose_experts(net, x), {Function::kClampedSwiglu, limit}));
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_");
  }
};

}  // namespace

const Architecture* gpt_oss_architecture() {
  static const GptOss architecture("gpt-oss");
  return &architecture;
}

}  // namespace tileq
