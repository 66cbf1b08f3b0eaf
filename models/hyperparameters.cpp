#include "models/hyperparameters.h"

#include <algorithm>
#include <tuple>

#include "base/arithmetic.h"
#include "ggml/graph.h"
#include "models/architecture.h"

namespace tileq {
namespace {

constexpr int64_t kMaxLayers = 4096;
constexpr std::string_view kPredictionKey = "nextn_predict_layers";
constexpr std::string_view kWindowKey = "attention.sliding_window";

// The pattern is a flag for each layer, or a period.
void read_window_keys(const Metadata& keys, Hyperparameters& shape, int64_t period) {
  const std::string pattern_key = shape.key(kPatternKey);
  const Value* pattern = keys.find(pattern_key);
  if (pattern == nullptr && period == kNoneSlides) return;
  shape.window = keys.integer(shape.key(kWindowKey), 0, kMaxSize, 0);
  if (shape.window == 0) return;
  if (pattern == nullptr || pattern->type() != ValueType::kArray) {
    period = keys.integer(pattern_key, 0, kMaxSize, period);
    for (int64_t layer = 0; period != kAllSlide && layer < shape.layers; ++layer)
      shape.sliding_layers.push_back(slides_by_period(layer, period));
    return;
  }
  concerning("key " + pattern_key, [&] {
    if (pattern->element_count() != shape.layers) {
      fail("it has ", pattern->element_count(), " entries, for ", shape.layers, " layers");
    }
    for (const Value& slides : pattern->elements(shape.layers)) {
      shape.sliding_layers.push_back(slides.as_flag());
    }
  });
}

}  // namespace

std::string Hyperparameters::key(std::string_view name) const {
  return concat(architecture->name, '.', name);
}

Metadata Hyperparameters::own_keys_in(const Metadata& metadata) const {
  Metadata own;
  for (const auto& [name, value] : metadata.entries()) {
    if (name.starts_with(key(""))) own.set(name, value);
  }
  return own;
}

void Hyperparameters::check_limits() const {
  for (const auto& [what, value, limit] :
       {std::tuple{"the number of layers", layers + prediction_layers, kMaxLayers},
        {"the head size", head_size, kMaxHeadSize},
        {"the number of experts", experts, kMaxExperts}}) {
    if (value > limit) fail(what, " is ", value, ", above the limit of ", limit);
  }
}

Hyperparameters Hyperparameters::read(const Metadata& metadata) {
  Hyperparameters shape{.architecture = &architecture_named(metadata.text("general.architecture"))};
  shape.architecture->read_keys(metadata, shape);
  if (metadata.integer(shape.key("expert_count"), 0, kMaxExperts, 0) != shape.experts) {
    fail("a ", shape.architecture->name, " model cannot have experts");
  }
  shape.causal = metadata.flag(shape.key("attention.causal"), true);
  return shape;
}

void Hyperparameters::write(Metadata& metadata) const {
  metadata.set("general.architecture", Value::text(architecture->name));
  architecture->write_keys(*this, metadata);
}

bool has_period(const Hyperparameters& shape, int64_t period) {
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    if ((shape.window_of(layer) > 0) != slides_by_period(layer, period)) return false;
  }
  return true;
}

void read_size_keys(const Metadata& keys, Hyperparameters& shape,
                    std::string_view feed_forward_key) {
  const auto size = [&](std::string_view name, std::optional<int64_t> fallback = {}) {
    return keys.integer(shape.key(name), 1, kMaxRowWeights, fallback);
  };
  shape.context = keys.integer(shape.key("context_length"), 1, kMaxSize);
  shape.width = size("embedding_length");
  shape.layers = keys.integer(shape.key("block_count"), 1, kMaxLayers);
  shape.prediction_layers = keys.integer(shape.key(kPredictionKey), 0, shape.layers - 1, 0);
  shape.layers -= shape.prediction_layers;
  shape.feed_forward = size(feed_forward_key);
  shape.heads = size("attention.head_count");
  shape.kv_heads = size("attention.head_count_kv", shape.heads);
  shape.head_size = size("attention.key_length", shape.width / shape.heads);
  if (size("attention.value_length", shape.head_size) != shape.head_size) {
    fail("keys and values of different lengths are not supported");
  }
  shape.check_limits();
}

void read_expert_keys(const Metadata& keys, Hyperparameters& shape) {
  shape.experts = keys.integer(shape.key("expert_count"), 0, kMaxExperts, 0);
  if (shape.experts == 0) return;
  shape.experts_used =
      keys.integer(shape.key("expert_used_count"), 1, std::min(shape.experts, kMaxExpertsUsed));
}

void read_attention_keys(const Metadata& keys, Hyperparameters& shape, int64_t period) {
  shape.epsilon = keys.positive_real(shape.key(kRmsEpsilonKey));
  read_rope_keys(keys, shape);
  read_window_keys(keys, shape, period);
}

void write_size_keys(const Hyperparameters& shape, Metadata& keys) {
  keys.set(shape.key("block_count"), Value::u32(shape.layers + shape.prediction_layers));
  if (shape.prediction_layers > 0)
    keys.set(shape.key(kPredictionKey), Value::u32(shape.prediction_layers));
  keys.set(shape.key("context_length"), Value::u32(shape.context));
  keys.set(shape.key("embedding_length"), Value::u32(shape.width));
  keys.set(shape.key("feed_forward_length"), Value::u32(shape.feed_forward));
  if (shape.experts == 0) return;
  keys.set(shape.key("expert_count"), Value::u32(shape.experts));
  keys.set(shape.key("expert_used_count"), Value::u32(shape.experts_used));
}

void write_head_keys(const Hyperparameters& shape, Metadata& keys) {
  keys.set(shape.key("attention.head_count"), Value::u32(shape.heads));
  keys.set(shape.key(kRmsEpsilonKey), Value::f32(shape.epsilon));
  if (!shape.causal) keys.set(shape.key("attention.causal"), Value::flag(false));
  keys.set(shape.key("attention.head_count_kv"), Value::u32(shape.kv_heads));
  keys.set(shape.key("attention.key_length"), Value::u32(shape.head_size));
  keys.set(shape.key("attention.value_length"), Value::u32(shape.head_size));
}

void write_window_keys(const Hyperparameters& shape, Metadata& keys, int64_t period) {
  if (shape.window == 0) return;
  keys.set(shape.key(kWindowKey), Value::u32(shape.window));
  if (has_period(shape, period)) return;
  std::vector<Value> pattern;
  pattern.reserve(shape.layers);
  for (int64_t layer = 0; layer < shape.layers; ++layer)
    pattern.push_back(Value::flag(shape.window_of(layer) > 0));
  keys.set(shape.key(kPatternKey), Value::array(ValueType::kBool, pattern));
}

void write_decoder_keys(const Hyperparameters& shape, Metadata& keys, int64_t period) {
  write_size_keys(shape, keys);
  write_head_keys(shape, keys);
  write_window_keys(shape, keys, period);
  write_rope_keys(shape, keys);
}

}  // namespace tileq
