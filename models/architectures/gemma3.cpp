// Gemma 3's text model: four norms to a layer, a GELU gate, and local layers between the global
// ones, with a window and a RoPE of their own.
#include <algorithm>
#include <cmath>

#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"
#include "models/checkpoint/rope_config.h"

namespace tileq {
namespace {

constexpr int64_t kPeriod = 6;  // Of the global layers.
constexpr double kLocalBase = 10000;
constexpr std::string_view kLocalBaseKey = "rope.freq_base_swa";
constexpr std::string_view kScaleKey = "attention.scale";
constexpr std::string_view kSoftCapKey = "final_logit_softcapping";

// The peers have no key for query_pre_attn_scalar, and know the 27B model by its layers.
double implied_scalar(const Hyperparameters& shape) {
  return static_cast<double>(shape.layers == 62 ? std::max<int64_t>(1, shape.width / shape.heads)
                                                : shape.head_size);
}

// transformers 5 has settings for each type of layer. Before it, rope_theta and rope_scaling were
// the global layers', and the local ones had only rope_local_base_freq.
void parse_both_ropes(const Json& json, Config& config) {
  const Json& by_type = member(json, "rope_parameters");
  if (by_type.size() != by_type.count("full_attention") + by_type.count("sliding_attention")) {
    fail("'rope_parameters' must hold only 'full_attention' and 'sliding_attention'");
  }
  Json global = value_or(by_type, "full_attention", Json::object());
  global.update(value_or(json, "rope_scaling", Json::object()));
  global.emplace("rope_theta", member(json, "rope_theta"));
  global.emplace("partial_rotary_factor", member(json, "partial_rotary_factor"));
  parse_rope(global, config);

  const Json& local = member(by_type, "sliding_attention");
  if (rope_type(local) != "default") {
    fail("'rope_type' is ", rope_type(local),
         " for sliding_attention, but tileq supports only default");
  }
  const double base =
      read_positive(local, "rope_theta", read_positive(json, "rope_local_base_freq", kLocalBase));
  config.set(kLocalBaseKey, Value::f32(base));
  if (base != kLocalBase) {
    config.warnings.push_back(concat("ik_llama.cpp ignores the local layers' RoPE base of ", base,
                                     ", so its results will differ"));
  }
}

void parse_windows(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  if (json.contains("sliding_window")) required<int64_t>(json, "sliding_window");
  // A local layer has its own RoPE even if no context fills its window.
  shape.window = read_window(json, 4096);
  if (shape.window == 0) shape.window = kMaxRowWeights;
  const int64_t period = read_size(json, "sliding_window_pattern", kPeriod);
  choose_sliding_layers(json, shape,
                        [&](int64_t layer) { return slides_by_period(layer, period); });
  if (!has_period(shape, kPeriod)) {
    config.warnings.emplace_back(
        "ik_llama.cpp takes every sixth layer, and no other, to be global, so its results will "
        "differ");
  }
}

void parse_text(const Json& json, Config& config) {
  parse_sizes(json,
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
  config.tied_embeddings = value_or(json, "tie_word_embeddings", true);
  config.tokenizer_class.fallback = "GemmaTokenizer";
  expect_name(json, "hidden_activation", kTanhGeluNames);
  expect_flag(json, "use_bidirectional_attention", false);
  // transformers reads it and then does not apply it, so there is nothing to agree with.
  if (!member(json, "attn_logit_softcapping").is_null()) {
    fail("'attn_logit_softcapping' is not supported");
  }
  parse_attention_bias(json, config);
  parse_both_ropes(json, config);
  parse_windows(json, config);
  if (!member(json, "final_logit_softcapping").is_null()) {
    config.set(kSoftCapKey, Value::f32(read_positive(json, "final_logit_softcapping")));
  }
  if (const double scalar = read_positive(json, "query_pre_attn_scalar", 256);
      scalar != implied_scalar(shape)) {
    config.set(kScaleKey, Value::f32(1 / std::sqrt(scalar)));
    config.warnings.push_back(concat("other engines take 'query_pre_attn_scalar' to be ",
                                     implied_scalar(shape), ", so their results will differ"));
  }
}

void parse_multimodal(const Json& json, Config& config) {
  const Json text = value_or(json, "text_config", Json::object());
  if (!text.is_object()) fail("'text_config' is not an object");
  concerning("'text_config'", [&] {
    // transformers applies it only in the text model on its own, and llama.cpp in both.
    if (!member(text, "final_logit_softcapping").is_null()) {
      fail("'final_logit_softcapping' is not supported");
    }
    parse_text(text, config);
  });
  config.shape.causal &= value_or(text, "is_causal", true);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", true);
}

struct Gemma3 : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"gemma3_text", parse_text, "rope_local_base_freq"}, {"gemma3", parse_multimodal}};
  }

  TensorNames tensor_names() const override {
    return {.after_layers = {{"norm", "output_norm", plus_one}, {"lm_head", "output"}}};
  }

  Modules modules(const Layer& /*layer*/) const override {
    return joined({{{"input_layernorm", "attn_norm", plus_one},
                    {"self_attn.q_proj", "attn_q"},
                    {"self_attn.k_proj", "attn_k"},
                    {"self_attn.v_proj", "attn_v"}},
                   head_norm_modules(plus_one),
                   {{"self_attn.o_proj", "attn_output"},
                    {"post_attention_layernorm", "post_attention_norm", plus_one},
                    {"pre_feedforward_layernorm", "ffn_norm", plus_one}},
                   gated_modules(),
                   {Module{"post_feedforward_layernorm", "post_ffw_norm", plus_one}}});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, kPeriod);
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    read_attention_keys(keys, shape, kPeriod);
  }

  std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const override {
    const Rope local{.base = keys.positive_real(shape.key(kLocalBaseKey), kLocalBase),
                     .scaling = RopeScaling::kNone,
                     .unrotated = shape.rope.unrotated};
    const double scale =
        keys.positive_real(shape.key(kScaleKey), 1 / std::sqrt(implied_scalar(shape)));
    std::vector<Layer> all = Architecture::layers(shape, keys);
    for (Layer& layer : all) {
      layer.attention_scale = static_cast<float>(scale);
      if (layer.window > 0) layer.rope = local;
    }
    return all;
  }

  NodeId embed(Builder& net) const override {
    return net.graph.scale(std::sqrt(static_cast<float>(net.shape.width)), token_embeddings(net));
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, head_norm(net, "attn_q_norm", heads.queries));
    heads.keys = rotate(net, head_norm(net, "attn_k_norm", heads.keys));
    net.add_to_residual(rms_norm(net, "post_attention_norm", attend(net, heads)));
    const NodeId x = gelu_gated_feed_forward(net, rms_norm(net, "ffn_norm", net.residual));
    net.add_to_residual(rms_norm(net, "post_ffw_norm", x));
  }

  NodeId logits(Builder& net) const override {
    const NodeId x = Architecture::logits(net);
    const std::string key = net.shape.key(kSoftCapKey);
    const Value* cap = net.keys.find(key);
    if (cap == nullptr || *cap == Value::f32(0)) return x;
    return net.graph.soft_cap(static_cast<float>(net.keys.positive_real(key)), x);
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
