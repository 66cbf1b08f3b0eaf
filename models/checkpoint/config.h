// config.json, and the readers from which an architecture puts together its own.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "models/architecture.h"
#include "models/checkpoint/json_file.h"
#include "models/checkpoint/vocabulary/tokenizer_class.h"

namespace tileq {

struct Config {
  Hyperparameters shape;
  Metadata own_keys;  // Those that only this architecture has.
  bool tied_embeddings = false;
  std::set<std::string_view> biased;  // The modules that have a bias, by their GGUF names.
  // Of RoPE's frequencies, by the name of their tensor.
  std::map<std::string, std::vector<float>> rope_divisors;
  TokenizerClass tokenizer_class;
  std::string weights_file;  // Empty unless the config names it.
  std::vector<std::string> warnings;

  // Sets one of `own_keys`, by its name after the architecture's.
  void set(std::string_view key, Value value) { own_keys.set(shape.key(key), std::move(value)); }
  void warn_that_engines_ignore(std::string_view setting) {
    warnings.push_back(concat("other engines ignore ", setting, ", so their results will differ"));
  }
};

// Reads config.json, refusing any setting that would make our graph differ from transformers'.
Config parse_config(const Json& json);

// These refuse a value out of range, naming its key.
int64_t read_size(const Json& json, const std::string& key, std::optional<int64_t> fallback = {});
// It may be zero.
int64_t read_count(const Json& json, const std::string& key, int64_t fallback);
double read_positive(const Json& json, const std::string& key, std::optional<double> fallback = {});
double read_epsilon(const Json& json, const std::string& key, double fallback);
// `alias` if the config has it, since transformers lets that override `key`.
std::string spelling(const Json& json, const std::string& key, const std::string& alias);

// transformers has several names for one function.
inline constexpr std::string_view kSiluNames = "silu swish";
inline constexpr std::string_view kTanhGeluNames =
    "gelu_new gelu_pytorch_tanh gelu_python_tanh gelu_fast gelu_accurate";

// These refuse any other setting by name. An absent key passes.
void expect_flag(const Json& json, const std::string& key, bool supported);
void expect_number(const Json& json, const std::string& key, double supported);
void expect_name(const Json& json, const std::string& key, std::string_view names);
void expect_uniform_layers(const Json& json);
// Of the list at `key`.
void expect_one_to_a_layer(std::string_view key, size_t entries, int64_t layers);

// layer_types, with one of `names` for each layer. It is empty if the config has none.
std::vector<std::string> read_layer_types(const Json& json, int64_t layers, std::string_view names);

// What transformers takes for the keys that a config leaves out. These are Llama's.
struct Defaults {
  int64_t context = 2048;
  int64_t width = 4096;
  int64_t layers = 32;
  int64_t feed_forward = 11008;
  int64_t heads = 32;
  int64_t kv_heads = 0;   // 0 for one to each query head.
  int64_t head_size = 0;  // 0 for the width over the heads.
  double epsilon = 1e-6;
  double rope_base = 10000;
};

// The sizes and the epsilon, under the names that Llama's descendants share.
void parse_sizes(const Json& json, const Defaults& defaults, Config& config);
// Those, tie_word_embeddings, SiLU and RoPE. Given its default, it heeds partial_rotary_factor.
void parse_decoder(const Json& json, const Defaults& defaults, Config& config,
                   std::optional<double> rotated_part = {});
void parse_attention_bias(const Json& json, Config& config);

// sliding_window, or 0 for none: if it is null, or longer than any context.
int64_t read_window(const Json& json, int64_t fallback);
// The same, but only under use_sliding_window.
int64_t read_switched_window(const Json& json);
// Gives the window of `shape` to the layers that layer_types names, or else to those that `slides`.
void choose_sliding_layers(const Json& json, Hyperparameters& shape,
                           const std::function<bool(int64_t layer)>& slides);

}  // namespace tileq
