#include "models/checkpoint/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "ggml/tensor.h"
#include "models/checkpoint/rope_config.h"

namespace tileq {
namespace {

int64_t read_size(const Json& json, const std::string& key, std::optional<int64_t> fallback = {}) {
  const int64_t size = fallback ? value_or(json, key, *fallback) : required<int64_t>(json, key);
  if (size < 1 || size > kMaxRowWeights) {
    fail("'", key, "' is ", size, ", but must be from 1 to ", kMaxRowWeights);
  }
  return size;
}

// A number of positions has no upper limit, since configs write a huge one to mean "any".
int64_t read_length(const Json& json, const std::string& key, int64_t fallback) {
  const int64_t length = value_or(json, key, fallback);
  if (length < 1) fail("'", key, "' is ", length, ", but must be positive");
  return length;
}

// Engines need a positive one. The least normal float vanishes beside any real mean square.
double read_epsilon(const Json& json, const std::string& key, double fallback) {
  const double epsilon = value_or(json, key, fallback);
  if (epsilon < 0) fail("'", key, "' is ", epsilon, ", but must not be negative");
  return std::max<double>(epsilon, std::numeric_limits<float>::min());
}

template <class T>
void expect(const Json& json, const std::string& key, const T& supported) {
  if (const T value = value_or(json, key, supported); value != supported) {
    fail(fmt::format("'{}' is {}, but tileq supports only {}", key, value, supported));
  }
}

// transformers has several names for one function.
void expect_activation(const Json& json, const std::string& key,
                       std::initializer_list<std::string> names) {
  if (std::ranges::count(names, value_or(json, key, *names.begin())) == 0) {
    expect(json, key, *names.begin());
  }
}

// `alias` if the config has it, since transformers lets that override `key`.
std::string spelling(const Json& json, const std::string& key, const std::string& alias) {
  return member(json, alias).is_null() ? key : alias;
}

void parse_gpt2(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.context = read_size(json, spelling(json, "n_positions", "max_position_embeddings"), 1024);
  shape.width = read_size(json, spelling(json, "n_embd", "hidden_size"), 768);
  shape.layers = read_size(json, spelling(json, "n_layer", "num_hidden_layers"), 12);
  shape.feed_forward = read_size(json, "n_inner", 4 * shape.width);
  shape.heads = shape.kv_heads =
      read_size(json, spelling(json, "n_head", "num_attention_heads"), 12);
  shape.head_size = shape.width / shape.heads;
  shape.epsilon = read_epsilon(json, "layer_norm_epsilon", 1e-5);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", true);
  config.biased = {"attn_norm", "attn_qkv", "attn_output", "ffn_norm",
                   "ffn_up",    "ffn_down", "output_norm"};
  expect_activation(
      json, "activation_function",
      {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"});
  expect(json, "scale_attn_weights", true);
  if (shape.layers > 1) expect(json, "scale_attn_by_inverse_layer_idx", false);
}

// What transformers takes for the keys that a config leaves out. These are Llama's.
struct Defaults {
  int64_t context = 2048;
  int64_t width = 4096;
  int64_t layers = 32;
  int64_t feed_forward = 11008;
  int64_t kv_heads = 0;   // 0 for one to each query head.
  int64_t head_size = 0;  // 0 for the width over the heads.
  double epsilon = 1e-6;
  double rope_base = 10000;
};

// The keys that all of Llama's descendants share.
void parse_decoder(const Json& json, const Defaults& defaults, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.context = read_length(json, "max_position_embeddings", defaults.context);
  shape.width = read_size(json, "hidden_size", defaults.width);
  shape.layers = read_size(json, "num_hidden_layers", defaults.layers);
  shape.feed_forward = read_size(json, "intermediate_size", defaults.feed_forward);
  shape.heads = read_size(json, "num_attention_heads", 32);
  // Null, unlike absence, always means one to each query head.
  const bool takes_default = !json.contains("num_key_value_heads") && defaults.kv_heads > 0 &&
                             shape.heads % defaults.kv_heads == 0;
  shape.kv_heads =
      read_size(json, "num_key_value_heads", takes_default ? defaults.kv_heads : shape.heads);
  shape.head_size = read_size(
      json, "head_dim", defaults.head_size > 0 ? defaults.head_size : shape.width / shape.heads);
  shape.epsilon = read_epsilon(json, "rms_norm_eps", defaults.epsilon);
  shape.rope_base = defaults.rope_base;
  shape.check_limits();
  config.tied_embeddings = value_or(json, "tie_word_embeddings", false);
  expect_activation(json, "hidden_act", {"silu", "swish"});
  parse_rope(json, config);
  // Only now, since RoPE may take its factor from the whole length.
  shape.context = std::min(shape.context, kMaxRowWeights);
}

// Null means no window, unlike absence. Nor does one count that is longer than any context.
int64_t read_window(const Json& json, int64_t fallback) {
  if (!json.contains("sliding_window")) return fallback;
  if (json.at("sliding_window").is_null()) return 0;
  const int64_t window = read_length(json, "sliding_window", fallback);
  return window > kMaxRowWeights ? 0 : window;
}

// Without layer_types, the layers from `first` on have the window.
void choose_sliding_layers(const Json& json, int64_t first, Hyperparameters& shape) {
  const auto types = value_or<std::vector<std::string>>(json, "layer_types", {});
  if (shape.window == 0) return;
  if (!types.empty() && std::ssize(types) != shape.layers) {
    fail("'layer_types' has ", types.size(), " entries, for ", shape.layers, " layers");
  }
  for (const std::string& type : types) {
    if (type != "sliding_attention" && type != "full_attention" && type != "attention") {
      fail("'layer_types' has '", type, "', which is not supported");
    }
  }
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    shape.sliding_layers.push_back(types.empty() ? layer >= first
                                                 : types[layer] == "sliding_attention");
  }
  const auto count = std::count(shape.sliding_layers.begin(), shape.sliding_layers.end(), true);
  if (count == 0) shape.window = 0;
  if (count == 0 || count == shape.layers) shape.sliding_layers.clear();
}

void parse_attention_bias(const Json& json, Config& config) {
  if (value_or(json, "attention_bias", false)) {
    config.biased.insert({"attn_q", "attn_k", "attn_v", "attn_output"});
  }
}

void parse_llama(const Json& json, Config& config) {
  parse_decoder(json, {}, config);
  parse_attention_bias(json, config);
  if (value_or(json, "mlp_bias", false)) config.biased.insert({"ffn_gate", "ffn_up", "ffn_down"});
}

void parse_mistral(const Json& json, Config& config) {
  parse_decoder(json, {.context = 131072, .feed_forward = 14336, .kv_heads = 8}, config);
  config.shape.window = read_window(json, 4096);
  choose_sliding_layers(json, 0, config.shape);
}

void parse_mixtral(const Json& json, Config& config) {
  parse_decoder(
      json,
      {.context = 131072, .feed_forward = 14336, .kv_heads = 8, .epsilon = 1e-5, .rope_base = 1e6},
      config);
  config.shape.window = read_window(json, 0);
  config.shape.experts = read_size(json, spelling(json, "num_local_experts", "num_experts"), 8);
  config.shape.experts_used = read_size(json, "num_experts_per_tok", 2);
}

void parse_phi3(const Json& json, Config& config) {
  Json whole = json;
  // This default overrides a value under rope_scaling.
  whole.emplace("original_max_position_embeddings", 4096);
  parse_decoder(whole, {.context = 4096, .width = 3072, .feed_forward = 8192, .epsilon = 1e-5},
                config);
  config.shape.window = read_window(json, 0);
}

int64_t read_qwen_window(const Json& json) {
  return value_or(json, "use_sliding_window", false) ? read_window(json, 4096) : 0;
}

void parse_dense_qwen(const Json& json, int64_t default_head_size, Config& config) {
  parse_decoder(
      json,
      {.context = 32768, .feed_forward = 22016, .kv_heads = 32, .head_size = default_head_size},
      config);
  config.shape.window = read_qwen_window(json);
  choose_sliding_layers(json, value_or<int64_t>(json, "max_window_layers", 28), config.shape);
}

void parse_qwen2(const Json& json, Config& config) {
  parse_dense_qwen(json, 0, config);
  config.biased = {"attn_q", "attn_k", "attn_v"};
}

void parse_qwen3(const Json& json, Config& config) {
  parse_dense_qwen(json, 128, config);
  parse_attention_bias(json, config);
}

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
  shape.window = read_qwen_window(json);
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

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  void (*parse)(const Json& json, Config& config);
};

constexpr Family kFamilies[] = {
    {"llama", "llama", parse_llama},
    {"mistral", "llama", parse_mistral},
    {"ministral", "llama", parse_mistral},
    {"mixtral", "llama", parse_mixtral},
    {"qwen2", "qwen2", parse_qwen2},
    {"qwen3", "qwen3", parse_qwen3},
    {"qwen3_moe", "qwen3moe", parse_qwen3_moe},
    {"phi3", "phi3", parse_phi3},
    {"gpt2", "gpt2", parse_gpt2},
};

const Family& family_of(const std::string& model_type) {
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return family;
    known += concat(known.empty() ? "" : ", ", family.model_type);
  }
  fail("the architecture '", model_type, "' is unknown; tileq converts ", known);
}

}  // namespace

Config parse_config(const Json& json) {
  const Family& family = family_of(required<std::string>(json, "model_type"));
  if (!std::ranges::all_of(member(json, "per_layer_config"), &Json::empty)) {
    fail("'per_layer_config' is not supported");
  }
  Config config;
  config.shape.architecture = &architecture_named(family.architecture);
  config.shape.causal = value_or(json, "is_causal", true);
  config.weights_file = value_or<std::string>(json, "transformers_weights", "");
  family.parse(json, config);
  config.shape.check_limits();
  return config;
}

}  // namespace tileq
