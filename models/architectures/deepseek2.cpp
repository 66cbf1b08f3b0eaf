// DeepSeek-V3 and R1, and Kimi-K2: latent attention, and a mixture with shared experts. GGUF files
// of DeepSeek-V2 and GLM-4.7-Flash have the same architecture, in other sizes.
#include <cmath>

#include "models/architecture.h"
#include "models/blocks/latent_attention.h"
#include "models/checkpoint/mixture_config.h"
#include "models/checkpoint/rope_config.h"
#include "models/mixture.h"

namespace tileq {
namespace {

constexpr std::string_view kQueryRankKey = "attention.q_lora_rank";
constexpr std::string_view kLatentKey = "attention.kv_lora_rank";
// With the second pair, the first describes the latent as one head that all queries share.
constexpr std::string_view kKeyLengthKey = "attention.key_length";
constexpr std::string_view kValueLengthKey = "attention.value_length";
constexpr std::string_view kHeadKeyLengthKey = "attention.key_length_mla";
constexpr std::string_view kHeadValueLengthKey = "attention.value_length_mla";
constexpr std::string_view kLogMultiplierKey = "rope.scaling.yarn_log_multiplier";
// Other engines ignore these three.
constexpr std::string_view kMagnitudeKey = "rope.scaling.yarn_attn_factor";
constexpr std::string_view kInterleavedKey = "rope.interleaved";
constexpr std::string_view kInnerEpsilonKey = "attention.latent_norm_rms_epsilon";

// Whatever rms_norm_eps is.
constexpr float kInnerEpsilon = 1e-6F;

void set_latent_keys(const Hyperparameters& shape, int64_t query_rank, int64_t latent,
                     int64_t value, Metadata& keys) {
  const int64_t turned = shape.head_size - shape.rope.unrotated;
  keys.set(shape.key(kQueryRankKey), Value::u32(query_rank));
  keys.set(shape.key(kLatentKey), Value::u32(latent));
  keys.set(shape.key(kKeyLengthKey), Value::u32(latent + turned));
  keys.set(shape.key(kValueLengthKey), Value::u32(latent));
  keys.set(shape.key(kHeadValueLengthKey), Value::u32(value));
}

// mscale_all_dim scales all of each score. The published models leave the turned values' size
// alone, and other engines assume that.
void parse_yarn_scales(const Json& parameters, Config& config) {
  const double all = value_or(parameters, "mscale_all_dim", 0.0);
  const float magnitude = rope_magnitude(config.shape.rope);
  if (all != 0) config.set(kLogMultiplierKey, Value::f32(0.1 * all));
  if (std::abs(magnitude - 1) < 1e-6F && (all != 0 || config.shape.rope.factor <= 1)) return;
  config.set(kMagnitudeKey, Value::f32(magnitude));
  config.warn_that_engines_ignore(
      "YaRN's 'attention_factor', and an 'mscale' unlike 'mscale_all_dim'");
}

// RoPE turns the last values of each head, and its settings are those of that part alone.
void parse_latent_heads(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.head_size = read_size(json, "qk_rope_head_dim", 64);
  shape.check_limits();
  const Json parameters = rope_parameters(json, config);
  const std::string type = rope_type(parameters);
  if (type != "default" && type != "yarn") refuse_rope_type(type);
  parse_rope(parameters, config);
  if (type == "yarn") parse_yarn_scales(parameters, config);
  shape.rope.unrotated = read_size(json, "qk_nope_head_dim", 128);
  shape.head_size += shape.rope.unrotated;

  // In these two, null is not the same as absence.
  const int64_t query_rank =
      read_count(json, "q_lora_rank", json.contains("q_lora_rank") ? 0 : 1536);
  if (!value_or(json, "rope_interleave", !json.contains("rope_interleave"))) {
    config.set(kInterleavedKey, Value::flag(false));
    config.warn_that_engines_ignore("'rope_interleave'");
  }
  set_latent_keys(shape, query_rank, read_size(json, "kv_lora_rank", 512),
                  read_size(json, "v_head_dim", 128), config.own_keys);
}

void parse_deepseek_v3(const Json& json, Config& config) {
  parse_sizes(json,
              {.context = 4096,
               .width = 7168,
               .layers = 61,
               .feed_forward = 18432,
               .heads = 128,
               .head_size = 64},
              config);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", false);
  expect_name(json, "hidden_act", kSiluNames);
  parse_latent_heads(json, config);
  parse_grouped_mixture(json,
                        {.experts = 256,
                         .feed_forward = 2048,
                         .dense_layers = 3,
                         .scale = 2.5,
                         .groups = 8,
                         .groups_used = 4},
                        config);
  if (value_or(json, "attention_bias", false))
    config.biased = {"attn_q_a", "attn_kv_a_mqa", "attn_output"};
  if (static_cast<float>(config.shape.epsilon) != kInnerEpsilon) {
    config.set(kInnerEpsilonKey, Value::f32(kInnerEpsilon));
    config.warn_that_engines_ignore("that the norms inside attention do not follow 'rms_norm_eps'");
  }
}

bool is_stacked(const Metadata& keys, const Hyperparameters& shape) {
  return keys.find(shape.key(kHeadKeyLengthKey)) != nullptr;
}

// The architecture's keys, as if each head had keys and values as long as its queries.
Metadata with_plain_heads(const Metadata& keys, const Hyperparameters& shape) {
  Metadata plain = shape.own_keys_in(keys);
  const std::string length = shape.key(is_stacked(keys, shape) ? kHeadKeyLengthKey : kKeyLengthKey);
  plain.set(shape.key(kKeyLengthKey), Value::u32(keys.integer(length, 1, kMaxHeadSize)));
  plain.erase(shape.key(kValueLengthKey));
  return plain;
}

void read_rope_scales(const Metadata& keys, Hyperparameters& shape) {
  Rope& rope = shape.rope;
  if (rope.magnitude != 1)
    fail("key ", shape.key("rope.scaling.attn_factor"), " is not supported in this architecture");
  if (const std::string key = shape.key("attention.temperature_scale");
      keys.positive_unless_zero(key)) {
    fail("key ", key, ": scaling queries by their position is not supported");
  }
  if (rope.scaling != RopeScaling::kYarn) {
    if (rope.factor != 1 || rope.scaling != RopeScaling::kLinear)
      refuse_rope_type(keys.text(shape.key("rope.scaling.type"), "linear"));
    return;
  }
  const double usual = yarn_magnitude(rope.factor);
  const bool scales_scores = keys.positive_unless_zero(shape.key(kLogMultiplierKey)).has_value();
  rope.magnitude = keys.positive_real(shape.key(kMagnitudeKey), scales_scores ? 1 : usual) / usual;
}

LatentSizes latent_sizes(const Metadata& keys, const Hyperparameters& shape) {
  const bool stacked = is_stacked(keys, shape);
  return {
      .query_rank = keys.integer(shape.key(kQueryRankKey), 0, kMaxRowWeights, 0),
      .latent = keys.integer(shape.key(kLatentKey), 1, kMaxHeadSize),
      .value =
          keys.integer(shape.key(stacked ? kHeadValueLengthKey : kValueLengthKey), 1, kMaxHeadSize),
      .epsilon = static_cast<float>(keys.positive_real(shape.key(kInnerEpsilonKey), shape.epsilon)),
      .pairs = keys.flag(shape.key(kInterleavedKey), true) ? Pairs::kAdjacent : Pairs::kHalves,
      .is_stacked = stacked};
}

struct Deepseek2 : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"deepseek_v3", parse_deepseek_v3, "qk_head_dim"},
            {"kimi_k2", parse_deepseek_v3, "qk_head_dim"}};
  }

  Modules modules(const Layer& layer) const override {
    return joined({{{"input_layernorm", "attn_norm"},
                    {"self_attn.q_proj", "attn_q"},
                    {"self_attn.q_a_proj", "attn_q_a"},
                    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
                    {"self_attn.q_b_proj", "attn_q_b"},
                    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
                    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
                    {"self_attn.kv_b_proj", "attn_k_b", key_stack},
                    {"self_attn.kv_b_proj", "attn_v_b", value_stack},
                    {"self_attn.o_proj", "attn_output"}},
                   feed_forward_modules(layer)});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_size_keys(shape, keys);
    write_mixture_keys(shape, keys);
    keys.set(shape.key("attention.head_count"), Value::u32(shape.heads));
    keys.set(shape.key("attention.head_count_kv"), Value::u32(1));
    keys.set(shape.key(kHeadKeyLengthKey), Value::u32(shape.head_size));
    keys.set(shape.key(kRmsEpsilonKey), Value::f32(shape.epsilon));
    if (!shape.causal) keys.set(shape.key("attention.causal"), Value::flag(false));
    // Here other engines would apply the usual key for it to the whole score.
    Hyperparameters unmagnified = shape;
    unmagnified.rope.magnitude = 1;
    write_rope_keys(unmagnified, keys);
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(with_plain_heads(keys, shape), shape);
    // Early files of GLM-4.7-Flash name no gating, and the engines know them by their depth.
    const bool is_glm = shape.layers == 47 || shape.layers == 48;
    read_mixture_keys(keys, shape, is_glm ? Gating::kSigmoid : Gating::kSoftmax);
    shape.epsilon = keys.positive_real(shape.key(kRmsEpsilonKey));
    read_rope_keys(keys, shape);
    if (shape.rope.unrotated == 0)
      fail("key ", shape.key("rope.dimension_count"), " must leave a part of each head unturned");
    read_rope_scales(keys, shape);
  }

  std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const override {
    const double multiplier = keys.positive_unless_zero(shape.key(kLogMultiplierKey)).value_or(0);
    const double root = yarn_magnitude(shape.rope.factor, 10 * multiplier);
    std::vector<Layer> all = Architecture::layers(shape, keys);
    for (Layer& layer : all)
      layer.attention_scale = static_cast<float>(root * root / std::sqrt(shape.head_size));
    return all;
  }

  void add_layer(Builder& net) const override {
    const NodeId x = rms_norm(net, "attn_norm", net.residual);
    net.add_to_residual(latent_attention(net, latent_sizes(net.keys, net.shape), x));
    const Bias bias =
        net.layer.routing.gating == Gating::kSigmoid ? Bias::kRequired : Bias::kIfPresent;
    net.add_to_residual(feed_forward(net, rms_norm(net, "ffn_norm", net.residual), bias));
  }

  // DeepSeek-V3's, but for the numbers of layers and experts, and without its groups, which
  // ik_llama.cpp ignores.
  void write_speed_keys(Metadata& keys) const override {
    const Hyperparameters shape{.architecture = this,
                                .context = 163840,
                                .width = 7168,
                                .layers = 3,
                                .feed_forward = 2048,
                                .heads = 128,
                                .head_size = 192,
                                .epsilon = kInnerEpsilon,
                                .rope = {.unrotated = 128},
                                .experts = 32,
                                .experts_used = 8,
                                .routing = {.gating = Gating::kSigmoid, .scale = 2.5},
                                .shared_feed_forward = 2048,
                                .dense_layers = 1,
                                .dense_feed_forward = 18432};
    shape.write(keys);
    set_latent_keys(shape, 1536, 512, 128, keys);
  }

  // ik_llama.cpp aborts on a stack of heads in other sizes than the published ones. It tells by the
  // depth whether one matrix makes the queries.
  bool runs_in(Engine engine, const Metadata& keys) const override {
    if (engine != Engine::kIk) return true;
    const Hyperparameters shape = Hyperparameters::read(keys);
    const LatentSizes sizes = latent_sizes(keys, shape);
    const int64_t blocks = shape.layers + shape.prediction_layers;
    if ((sizes.query_rank == 0) != (blocks == 26 || blocks == 27)) return false;
    const int64_t turned = shape.head_size - shape.rope.unrotated;
    return !sizes.is_stacked || (sizes.latent == 512 && turned == 64 && shape.heads % 4 == 0);
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.ends_with(".bias") && !tensor.ends_with("exp_probs_b.bias");
  }
};

}  // namespace

const Architecture* deepseek2_architecture() {
  static const Deepseek2 architecture("deepseek2");
  return &architecture;
}

}  // namespace tileq
