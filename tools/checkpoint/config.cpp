#include "tools/checkpoint/config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ggml/tensor.h"

namespace tileq {
namespace {

int64_t read_size(const Json& json, const std::string& key, std::optional<int64_t> fallback = {}) {
  const int64_t size = fallback ? value_or(json, key, *fallback) : required<int64_t>(json, key);
  if (size < 1 || size > kMaxRowWeights) {
    fail("'", key, "' is ", size, ", but must be from 1 to ", kMaxRowWeights);
  }
  return size;
}

template <class T>
void expect(const Json& json, const std::string& key, const T& supported) {
  if (const T value = value_or(json, key, supported); value != supported) {
    fail("'", key, "' is ", std::boolalpha, value, ", but tileq supports only ", supported);
  }
}

Config parse_gpt2(const Json& json) {
  if (value_or<std::string>(json, "activation_function", "") != "gelu_pytorch_tanh") {
    expect<std::string>(json, "activation_function", "gelu_new");
  }
  expect(json, "scale_attn_weights", true);
  expect(json, "scale_attn_by_inverse_layer_idx", false);
  Config config;
  Hyperparameters& shape = config.shape;
  shape.architecture = &architecture_named("gpt2");
  shape.context = read_size(json, "n_positions", 1024);
  shape.width = read_size(json, "n_embd");
  shape.layers = read_size(json, "n_layer");
  shape.feed_forward = read_size(json, "n_inner", 4 * shape.width);
  shape.heads = shape.kv_heads = read_size(json, "n_head");
  shape.head_size = shape.width / shape.heads;
  shape.epsilon = value_or(json, "layer_norm_epsilon", 1e-5);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", true);
  return config;
}

// Pairs that turn many times within the original context are left alone, those that turn few times
// are slowed by the factor, and those between are blended.
std::vector<float> llama_3_divisors(const Json& scaling, const Hyperparameters& shape) {
  const auto factor = required<double>(scaling, "factor");
  const double few = value_or(scaling, "low_freq_factor", 1.0);
  const double many = value_or(scaling, "high_freq_factor", 4.0);
  const double context = value_or(scaling, "original_max_position_embeddings", 8192.0);
  if (factor <= 0 || many < few) {
    fail("Llama 3 RoPE needs a positive factor, and high_freq_factor >= low_freq_factor");
  }
  std::vector<float> divisors;
  for (int64_t i = 0; i < shape.head_size; i += 2) {
    const double frequency =
        std::pow(shape.rope_base, -static_cast<double>(i) / static_cast<double>(shape.head_size));
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - few) / (many - few), 0.0, 1.0);
    divisors.push_back(static_cast<float>(1 / (kept + (1 - kept) / factor)));
  }
  return divisors;
}

void parse_long_rope(const Json& json, const Json& scaling, Config& config) {
  Hyperparameters& shape = config.shape;
  for (const std::string length : {"long", "short"}) {
    const auto factors = required<std::vector<float>>(scaling, length + "_factor");
    if (std::ssize(factors) != shape.rope_pairs()) {
      fail("'", length, "_factor' has ", factors.size(), " values, but RoPE turns ",
           shape.rope_pairs(), " pairs");
    }
    config.rope_divisors["rope_factors_" + length + ".weight"] = factors;
  }
  const std::string key = "original_max_position_embeddings";
  shape.original_context = read_size(json, key, value_or<int64_t>(scaling, key, 4096));
  const auto original = static_cast<double>(shape.original_context);
  const double stretch = value_or(scaling, "factor", static_cast<double>(shape.context) / original);
  shape.rope_magnitude =
      value_or(scaling, "attention_factor",
               stretch > 1 ? std::sqrt(1 + std::log(stretch) / std::log(original)) : 1.0);
}

double rope_setting(const Json& json, const std::string& key, double fallback) {
  const double newer =
      value_or(member(json, "rope_parameters"), key, value_or(json, key, fallback));
  return value_or(member(json, "rope_scaling"), key, newer);
}

int64_t unrotated_values(const Json& json, int64_t head_size) {
  const std::string key = "partial_rotary_factor";
  const double part = rope_setting(json, key, 1.0);
  if (part <= 0 || part > 1) fail("'", key, "' is ", part, ", but must be above 0 and at most 1");
  return head_size - static_cast<int64_t>(static_cast<double>(head_size) * part);
}

// transformers 5 gathers under rope_parameters what was rope_theta and rope_scaling.
void parse_rope(const Json& json, Config& config) {
  const Json& parameters = member(json, "rope_parameters");
  const Json& scaling =
      member(json, "rope_scaling").is_null() ? parameters : member(json, "rope_scaling");
  const bool is_phi = config.shape.architecture->name == "phi3";
  if (is_phi) {
    config.shape.unrotated = unrotated_values(json, config.shape.head_size);
  } else {
    for (const Json* place : {&json, &parameters, &scaling})
      expect(*place, "partial_rotary_factor", 1.0);
  }
  config.shape.rope_base = rope_setting(json, "rope_theta", config.shape.rope_base);
  const auto type =
      value_or(scaling, "rope_type", value_or<std::string>(scaling, "type", "default"));
  if (type == "linear") {
    config.shape.rope_linear_factor = required<double>(scaling, "factor");
  } else if (type == "llama3" && config.shape.architecture->name == "llama") {
    config.rope_divisors["rope_freqs.weight"] = llama_3_divisors(scaling, config.shape);
  } else if (is_phi && (type == "longrope" || type == "su" || type == "yarn")) {
    parse_long_rope(json, scaling, config);  // Early Phi-3 configs gave it those other names.
  } else if (type != "default") {
    fail("RoPE scaling of the type '", type, "' is not supported");
  }
}

int64_t parse_window(const Json& json, const std::string& model_type) {
  if (model_type != "mistral" && model_type != "mixtral" && model_type != "phi3") return 0;
  // Here alone, null and absence differ.
  if (!json.contains("sliding_window")) return model_type == "mistral" ? 4096 : 0;
  if (json.at("sliding_window").is_null()) return 0;
  for (const Json& type : member(json, "layer_types")) {
    if (type != "sliding_attention") {
      fail("'layer_types' has ", type, ", but a sliding window must hold for every layer");
    }
  }
  return read_size(json, "sliding_window");
}

std::string architecture_of(const std::string& model_type) {
  if (model_type == "mistral" || model_type == "mixtral") return "llama";
  return model_type == "qwen3_moe" ? "qwen3moe" : model_type;
}

void parse_experts(const Json& json, Hyperparameters& shape) {
  const bool has_old_key = member(json, "num_local_experts").is_null();
  shape.experts = read_size(
      json, has_old_key && json.contains("num_experts") ? "num_experts" : "num_local_experts");
  shape.experts_used = read_size(json, "num_experts_per_tok");
  if (!shape.architecture->sizes_experts) return;
  shape.feed_forward = read_size(json, "moe_intermediate_size");
  // GGUF has no keys for these.
  if (!value_or(json, "norm_topk_prob", false)) fail("'norm_topk_prob' must be true");
  expect<int64_t>(json, "decoder_sparse_step", 1);
  if (!member(json, "mlp_only_layers").empty()) fail("'mlp_only_layers' must be empty");
}

Config parse_llama_family(const Json& json, const std::string& model_type) {
  Config config;
  Hyperparameters& shape = config.shape;
  shape.architecture = &architecture_named(architecture_of(model_type));
  expect<std::string>(json, "hidden_act", "silu");
  expect(json, "use_sliding_window", false);
  shape.window = parse_window(json, model_type);
  shape.context = read_size(json, "max_position_embeddings", model_type == "phi3" ? 4096 : 2048);
  shape.width = read_size(json, "hidden_size");
  shape.layers = read_size(json, "num_hidden_layers");
  shape.feed_forward = read_size(json, "intermediate_size");
  shape.heads = read_size(json, "num_attention_heads");
  shape.kv_heads = read_size(json, "num_key_value_heads", shape.heads);
  shape.head_size =
      read_size(json, "head_dim", model_type == "qwen3" ? 128 : shape.width / shape.heads);
  shape.epsilon =
      value_or(json, "rms_norm_eps", model_type == "phi3" || model_type == "mixtral" ? 1e-5 : 1e-6);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", false);
  if (model_type == "mixtral" || shape.architecture->sizes_experts) parse_experts(json, shape);
  shape.check_limits();
  if (model_type == "mixtral") shape.rope_base = 1e6;
  parse_rope(json, config);
  return config;
}

}  // namespace

Config parse_config(const Json& json) {
  const auto model_type = required<std::string>(json, "model_type");
  return model_type == "gpt2" ? parse_gpt2(json) : parse_llama_family(json, model_type);
}

}  // namespace tileq
