// Gemma 4's config.json.
#include <algorithm>
#include <charconv>

#include "models/architectures/gemma4.h"
#include "models/checkpoint/rope_config.h"

namespace tileq::gemma4 {
namespace {

// As a list, unless all layers agree.
void set_by_layer(Config& config, std::string_view key,
                  const std::function<int64_t(int64_t layer)>& size_of) {
  std::vector<int32_t> sizes(config.shape.layers);
  for (int64_t i = 0; i < config.shape.layers; ++i) sizes[i] = static_cast<int32_t>(size_of(i));
  const bool agree = std::ranges::count(sizes, sizes[0]) == config.shape.layers;
  config.set(key, agree ? Value::u32(sizes[0]) : Value::array(sizes));
}

void parse_windows(const Json& json, int64_t usual_window, Hyperparameters& shape) {
  const int64_t window = shape.window = gemma::read_local_window(json, usual_window);
  choose_sliding_layers(json, shape,
                        [](int64_t layer) { return slides_by_period(layer, gemma::kPeriod); });
  // transformers makes the last layer global, whatever the config says.
  std::vector<bool> local(shape.layers);
  for (int64_t layer = 0; layer + 1 < shape.layers; ++layer) local[layer] = is_local(shape, layer);
  shape.window = window;
  shape.sliding_layers = local;
}

struct HeadShape {
  int64_t size;
  int64_t kv_heads;

  bool operator==(const HeadShape&) const = default;
};

std::vector<HeadShape> listed_heads(const Json& by_layer, const Hyperparameters& shape) {
  if (!by_layer.is_null() && !by_layer.is_object()) fail("it is not an object");
  std::vector<HeadShape> all(shape.layers, {shape.head_size, shape.kv_heads});
  for (const auto& entry : by_layer.items()) {
    const std::string& number = entry.key();
    int64_t layer = -1;
    const char* end = number.data() + number.size();
    if (std::from_chars(number.data(), end, layer).ptr != end || layer < 0 || layer >= shape.layers)
      fail("'", number, "' is not one of ", shape.layers, " layers");
    for (const auto& setting : entry.value().items()) {
      if (setting.key() != "head_dim" && setting.key() != "num_key_value_heads")
        fail("'", setting.key(), "' is not supported for a single layer");
    }
    all[layer] = {read_size(entry.value(), "head_dim", shape.head_size),
                  read_size(entry.value(), "num_key_value_heads", shape.kv_heads)};
  }
  return all;
}

// The local layers' and the global ones'. Published configs have two keys for the global layers,
// which transformers saves again as per_layer_config.
std::pair<HeadShape, HeadShape> read_heads(const Json& json, const Hyperparameters& shape,
                                           bool keys_as_values) {
  if (!json.contains("per_layer_config")) {
    const int64_t kv_heads = read_size(json, "num_global_key_value_heads", shape.kv_heads);
    return {{shape.head_size, shape.kv_heads},
            {read_size(json, "global_head_dim", 512), keys_as_values ? kv_heads : shape.kv_heads}};
  }
  return concerning("'per_layer_config'", [&] {
    const std::vector<HeadShape> all = listed_heads(json["per_layer_config"], shape);
    HeadShape local = all.back();
    for (int64_t layer = 0; layer < shape.layers; ++layer) {
      if (is_local(shape, layer)) local = all[layer];
    }
    for (int64_t layer = 0; layer < shape.layers; ++layer) {
      if (all[layer] != (is_local(shape, layer) ? local : all.back()))
        fail("layer ", layer, " differs from a later one of its type");
    }
    return std::pair(local, all.back());
  });
}

// `shape` is left with the global layers' head size.
void parse_heads(const Json& json, Config& config) {
  Hyperparameters& shape = config.shape;
  const bool keys_as_values = value_or(json, "attention_k_eq_v", false);
  config.set(kKeysAsValuesKey, Value::flag(keys_as_values));
  const std::pair<HeadShape, HeadShape> heads = read_heads(json, shape, keys_as_values);
  for (const std::string_view key : {kLocalHeadKey, kLocalValueKey, kLocalTurnedKey})
    config.set(key, Value::u32(heads.first.size));
  set_by_layer(config, kKvHeadsKey, [&](int64_t layer) {
    return (is_local(shape, layer) ? heads.first : heads.second).kv_heads;
  });
  shape.head_size = heads.second.size;
  shape.check_limits();
}

void parse_ropes(const Json& json, Config& config) {
  for (const char* key : {"rope_scaling", "partial_rotary_factor"}) {
    if (!member(json, key).is_null())
      fail("'", key, "' is not supported outside 'rope_parameters'");
  }
  const Json& by_type = gemma::ropes_by_type(json);
  const Json usual = {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}};
  parse_rope(value_or(by_type, "full_attention", usual), config);
  gemma::parse_local_rope(by_type, gemma::kLocalBase, config);
  if (config.shape.rope.scaling == RopeScaling::kYarn) {
    config.warnings.emplace_back(
        "other engines apply YaRN to the local layers too, so their results will differ");
  }
  if (config.rope_divisors.empty())  // Other engines require the tensor.
    config.rope_divisors["rope_freqs.weight"].assign(config.shape.head_size / 2, 1);
}

void parse_borrowers(const Json& json, Config& config) {
  const Hyperparameters& shape = config.shape;
  const int64_t borrowers = read_count(json, "num_kv_shared_layers", 0);
  const int64_t first = std::max<int64_t>(0, shape.layers - borrowers);
  bool is_usual = true;
  for (int64_t layer = first; layer < shape.layers; ++layer) {
    const int64_t lender =
        concerning("'num_kv_shared_layers'", [&] { return lender_of(shape, layer, borrowers); });
    is_usual &= lender == first - (is_local(shape, layer) ? 2 : 1);
  }
  if (!is_usual) {
    config.warnings.emplace_back(
        "other engines take the last two layers with keys of their own to be a local and a global "
        "one, so their results will differ");
  }
  config.set(kBorrowersKey, Value::u32(borrowers));
  const int64_t factor = value_or(json, "use_double_wide_mlp", false) ? 2 : 1;
  set_by_layer(config, kLengthKey,
               [&](int64_t layer) { return shape.feed_forward * (layer < first ? 1 : factor); });
}

void parse_dense(const Json& json, int64_t usual_context, int64_t usual_window, Config& config) {
  Json uniform = json;
  uniform.erase("per_layer_config");
  gemma::parse_common(uniform,
                      {.context = usual_context,
                       .width = 2304,
                       .layers = 30,
                       .feed_forward = 9216,
                       .heads = 8,
                       .kv_heads = 4,
                       .head_size = 256,
                       .rope_base = 1e6},
                      config);
  // That one concerns only the tokens of an image.
  expect_name(json, "use_bidirectional_attention", "vision");
  parse_windows(json, usual_window, config.shape);
  parse_heads(json, config);
  parse_ropes(json, config);
  parse_borrowers(json, config);
  // Without the key, other engines take a cap of 30.
  config.set(gemma::kSoftCapKey, Value::f32(0));
  gemma::parse_soft_cap(json, config);
  config.set(kLayerInputKey, Value::u32(0));
}

}  // namespace

void parse_unified(const Json& json, Config& config) { parse_dense(json, 262144, 1024, config); }

void parse_text(const Json& json, Config& config) {
  parse_dense(json, 131072, 512, config);
  config.set(kLayerInputKey, Value::u32(read_count(json, "hidden_size_per_layer_input", 256)));
  if (!value_or(json, "enable_moe_block", false)) return;
  config.shape.experts = read_size(json, "num_experts");
  config.shape.experts_used = read_size(json, "top_k_experts");
  config.set(kExpertLengthKey, Value::u32(read_size(json, "moe_intermediate_size")));
}

}  // namespace tileq::gemma4
