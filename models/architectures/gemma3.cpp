// Gemma 3's text model. Its checkpoints hold each gain of a norm less one.
#include <algorithm>
#include <cmath>

#include "models/architectures/gemma.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/rope_config.h"

namespace tileq {
namespace {

constexpr std::string_view kScaleKey = "attention.scale";

// The peers have no key for query_pre_attn_scalar, and know the 27B model by its layers.
double implied_scalar(const Hyperparameters& shape) {
  return static_cast<double>(shape.layers == 62 ? std::max<int64_t>(1, shape.width / shape.heads)
                                                : shape.head_size);
}

// transformers 5 has settings for each type of layer. Before it, rope_theta and rope_scaling were
// the global layers', and the local ones had only rope_local_base_freq.
void parse_both_ropes(const Json& json, Config& config) {
  const Json& by_type = gemma::ropes_by_type(json);
  Json global = value_or(by_type, "full_attention", Json::object());
  global.update(value_or(json, "rope_scaling", Json::object()));
  global.emplace("rope_theta", member(json, "rope_theta"));
  global.emplace("partial_rotary_factor", member(json, "partial_rotary_factor"));
  parse_rope(global, config);

  const double base = gemma::parse_local_rope(
      by_type, read_positive(json, "rope_local_base_freq", gemma::kLocalBase), config);
  if (base != gemma::kLocalBase) {
    config.warnings.push_back(concat("ik_llama.cpp ignores the local layers' RoPE base of ", base,
                                     ", so its results will differ"));
  }
}

void parse_local_layers(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.window = gemma::read_local_window(json, 4096);
  const int64_t period = read_size(json, "sliding_window_pattern", gemma::kPeriod);
  choose_sliding_layers(json, shape,
                        [&](int64_t layer) { return slides_by_period(layer, period); });
  if (!has_period(shape, gemma::kPeriod)) {
    config.warnings.emplace_back(
        "ik_llama.cpp takes every sixth layer, and no other, to be global, so its results will "
        "differ");
  }
}

void parse_gemma3_text(const Json& json, Config& config) {
  gemma::parse_common(json,
                      {.context = 131072,
                       .width = 2304,
                       .layers = 26,
                       .feed_forward = 9216,
                       .heads = 8,
                       .kv_heads = 4,
                       .head_size = 256,
                       .rope_base = 1e6},
                      config);
  const Hyperparameters& shape = config.shape;
  expect_flag(json, "use_bidirectional_attention", false);
  // transformers reads it and then does not apply it, so there is nothing to agree with.
  if (!member(json, "attn_logit_softcapping").is_null()) {
    fail("'attn_logit_softcapping' is not supported");
  }
  parse_both_ropes(json, config);
  parse_local_layers(json, config);
  gemma::parse_soft_cap(json, config);
  if (const double scalar = read_positive(json, "query_pre_attn_scalar", 256);
      scalar != implied_scalar(shape)) {
    config.set(kScaleKey, Value::f32(1 / std::sqrt(scalar)));
    config.warnings.push_back(concat("other engines take 'query_pre_attn_scalar' to be ",
                                     implied_scalar(shape), ", so their results will differ"));
  }
}

void parse_gemma3(const Json& json, Config& config) {
  const Json text = value_or(json, "text_config", Json::object());
  if (!text.is_object()) fail("'text_config' is not an object");
  concerning("'text_config'", [&] {
    // transformers applies it only in the text model on its own, and llama.cpp in both.
    if (!member(text, "final_logit_softcapping").is_null()) {
      fail("'final_logit_softcapping' is not supported");
    }
    parse_gemma3_text(text, config);
  });
  config.shape.causal &= value_or(text, "is_causal", true);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", true);
}

struct Gemma3 : gemma::Base {
  using Base::Base;

  std::vector<ModelType> model_types() const override {
    return {{"gemma3_text", parse_gemma3_text, "rope_local_base_freq"}, {"gemma3", parse_gemma3}};
  }

  TensorNames tensor_names() const override {
    return {.after_layers = {{"norm", "output_norm", plus_one}, {"lm_head", "output"}}};
  }

  Modules modules(const Layer& /*layer*/) const override { return gemma::dense_modules(plus_one); }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, gemma::kPeriod);
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    read_attention_keys(keys, shape, gemma::kPeriod);
  }

  std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const override {
    const Rope local = gemma::local_rope(shape, keys);
    const double scale =
        keys.positive_real(shape.key(kScaleKey), 1 / std::sqrt(implied_scalar(shape)));
    std::vector<Layer> all = Architecture::layers(shape, keys);
    for (Layer& layer : all) {
      layer.attention_scale = static_cast<float>(scale);
      if (layer.window > 0) layer.rope = local;
    }
    return all;
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, head_norm(net, "attn_q_norm", heads.queries));
    heads.keys = rotate(net, head_norm(net, "attn_k_norm", heads.keys));
    net.add_to_residual(rms_norm(net, "post_attention_norm", attend(net, heads)));
    const NodeId x = gelu_gated_feed_forward(net, rms_norm(net, "ffn_norm", net.residual));
    net.add_to_residual(rms_norm(net, "post_ffw_norm", x));
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_") || tensor.ends_with("attn_output.bias");
  }
};

}  // namespace

const Architecture* gemma3_architecture() {
  static const Gemma3 architecture("gemma3");
  return &architecture;
}

}  // namespace tileq
