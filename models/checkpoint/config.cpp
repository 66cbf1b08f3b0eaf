#include "models/checkpoint/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "base/letters.h"
#include "ggml/tensor.h"
#include "models/checkpoint/rope_config.h"
#include "models/checkpoint/unread_keys.h"

namespace tileq {
namespace {

// A number of positions has no upper limit, since configs write a huge one to mean "any".
int64_t read_length(const Json& json, const std::string& key, int64_t fallback) {
  const int64_t length = value_or(json, key, fallback);
  if (length < 1) fail("'", key, "' is ", length, ", but must be positive");
  return length;
}

bool is_one_of(std::string_view names, const std::string& name) {
  return name.find(' ') == std::string::npos && is_listed(names, name);
}

}  // namespace

Config parse_config(const Json& json) {
  const auto [architecture, type] = model_type_named(required<std::string>(json, "model_type"));
  Config config;
  config.shape.architecture = architecture;
  config.shape.causal = value_or(json, "is_causal", true);
  config.weights_file = value_or<std::string>(json, "transformers_weights", "");
  type.parse(json, config);
  // Only now, since RoPE may take its factor from the whole length.
  config.shape.context = std::min(config.shape.context, kMaxRowWeights);
  config.shape.check_limits();
  const std::vector<std::string> unread = unread_keys(json, *architecture, type);
  if (unread.empty()) return config;
  const std::string doubt = fmt::format("{}: no setting of a {} model that tileq knows",
                                        fmt::join(unread, ", "), type.name);
  if (!tolerates_unread_keys(*architecture))
    fail(doubt, ". If a key does not change what the model computes, remove it");
  config.warnings.push_back(concat("config.json: ", doubt, ", so without effect"));
  return config;
}

int64_t read_size(const Json& json, const std::string& key, std::optional<int64_t> fallback) {
  const int64_t size = fallback ? value_or(json, key, *fallback) : required<int64_t>(json, key);
  if (size < 1 || size > kMaxRowWeights) {
    fail("'", key, "' is ", size, ", but must be from 1 to ", kMaxRowWeights);
  }
  return size;
}

int64_t read_count(const Json& json, const std::string& key, int64_t fallback) {
  if (value_or(json, key, fallback) < 0) fail("'", key, "' must not be negative");
  return value_or(json, key, fallback) == 0 ? 0 : read_size(json, key, fallback);
}

double read_positive(const Json& json, const std::string& key, std::optional<double> fallback) {
  const double value = fallback ? value_or(json, key, *fallback) : required<double>(json, key);
  if (value <= 0) fail("'", key, "' is ", value, ", but must be positive");
  return value;
}

// Engines need a positive one. The least normal float vanishes beside any real mean square.
double read_epsilon(const Json& json, const std::string& key, double fallback) {
  const double epsilon = value_or(json, key, fallback);
  if (epsilon < 0) fail("'", key, "' is ", epsilon, ", but must not be negative");
  return std::max<double>(epsilon, std::numeric_limits<float>::min());
}

void expect_flag(const Json& json, const std::string& key, bool supported) {
  if (value_or(json, key, supported) != supported) {
    fail("'", key, "' is ", Json(!supported), ", but tileq supports only ", Json(supported));
  }
}

void expect_number(const Json& json, const std::string& key, double supported) {
  if (const double value = value_or(json, key, supported); value != supported) {
    fail("'", key, "' is ", value, ", but tileq supports only ", supported);
  }
}

void expect_name(const Json& json, const std::string& key, std::string_view names) {
  const std::string first(names.substr(0, names.find(' ')));
  const std::string name = value_or(json, key, first);
  if (!is_one_of(names, name)) {
    fail("'", key, "' is ", name, ", but tileq supports only ", first);
  }
}

void expect_uniform_layers(const Json& json) {
  if (!std::ranges::all_of(member(json, "per_layer_config"), &Json::empty)) {
    fail("'per_layer_config' is not supported");
  }
}

void expect_one_to_a_layer(std::string_view key, size_t entries, int64_t layers) {
  if (entries != static_cast<size_t>(layers))
    fail("'", key, "' has ", entries, " entries, for ", layers, " layers");
}

std::vector<std::string> read_layer_types(const Json& json, int64_t layers,
                                          std::string_view names) {
  auto types = value_or<std::vector<std::string>>(json, "layer_types", {});
  if (!types.empty()) expect_one_to_a_layer("layer_types", types.size(), layers);
  for (const std::string& type : types) {
    if (!is_one_of(names, type)) fail("'layer_types' has '", type, "', which is not supported");
  }
  return types;
}

std::string spelling(const Json& json, const std::string& key, const std::string& alias) {
  return member(json, alias).is_null() ? key : alias;
}

void parse_sizes(const Json& json, const Defaults& defaults, Config& config) {
  expect_uniform_layers(json);
  Hyperparameters& shape = config.shape;
  shape.context = read_length(json, "max_position_embeddings", defaults.context);
  shape.width = read_size(json, "hidden_size", defaults.width);
  shape.layers = read_size(json, "num_hidden_layers", defaults.layers);
  shape.feed_forward = read_size(json, "intermediate_size", defaults.feed_forward);
  shape.heads = read_size(json, "num_attention_heads", defaults.heads);
  // Null, unlike absence, always means one to each query head.
  const bool takes_default = !json.contains("num_key_value_heads") && defaults.kv_heads > 0 &&
                             shape.heads % defaults.kv_heads == 0;
  shape.kv_heads =
      read_size(json, "num_key_value_heads", takes_default ? defaults.kv_heads : shape.heads);
  shape.head_size = read_size(
      json, "head_dim", defaults.head_size > 0 ? defaults.head_size : shape.width / shape.heads);
  shape.epsilon = read_epsilon(json, "rms_norm_eps", defaults.epsilon);
  shape.rope.base = defaults.rope_base;
  shape.check_limits();
}

void parse_decoder(const Json& json, const Defaults& defaults, Config& config,
                   std::optional<double> rotated_part) {
  parse_sizes(json, defaults, config);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", false);
  expect_name(json, "hidden_act", kSiluNames);
  const Json parameters = rope_parameters(json, config);
  if (rotated_part) return parse_partial_rope(parameters, *rotated_part, config);
  parse_rope(parameters, config);
}

int64_t read_window(const Json& json, int64_t fallback) {
  if (!json.contains("sliding_window")) return fallback;
  if (json.at("sliding_window").is_null()) return 0;
  const int64_t window = read_length(json, "sliding_window", fallback);
  return window > kMaxRowWeights ? 0 : window;
}

int64_t read_switched_window(const Json& json) {
  return value_or(json, "use_sliding_window", false) ? read_window(json, 4096) : 0;
}

void choose_sliding_layers(const Json& json, Hyperparameters& shape,
                           const std::function<bool(int64_t layer)>& slides) {
  if (shape.window == 0) return;
  const auto types =
      read_layer_types(json, shape.layers, "sliding_attention full_attention attention");
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    shape.sliding_layers.push_back(types.empty() ? slides(layer)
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

}  // namespace tileq
