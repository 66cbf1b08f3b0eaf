// Llama 4's text model. Most layers have RoPE and attend within chunks of the text. The others have
// no positions, see everything, and sharpen their scores as the text grows. Routing weights scale
// the experts' inputs.
#include <algorithm>

#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"

namespace tileq {
namespace {

// Other engines have these built in, so a file has keys only for what differs.
constexpr int64_t kLlama4Period = 4;  // Of the layers without RoPE.
constexpr int64_t kChunk = 8192;
constexpr double kTemperatureWeight = 0.1;
constexpr int64_t kTemperaturePeriod = 8192;

constexpr std::string_view kChunkKey = "attention.sliding_window";
constexpr std::string_view kStepKey = "interleave_moe_layer_step";
constexpr std::string_view kRopeLayersKey = "rope.layers";  // 1 for each that has it, or 0.
constexpr std::string_view kHeadNormKey = "attention.qk_norm";
constexpr std::string_view kTuningKey = "attention.temperature_tuning";
constexpr std::string_view kWeightKey = "attention.temperature_scale";
constexpr std::string_view kPeriodKey = "attention.temperature_length";

bool implies_rope(const Hyperparameters& shape, int64_t layer) {
  return shape.window == 0 || slides_by_period(layer, kLlama4Period);
}
// The engines know Maverick, which has none, by its experts.
bool implies_head_norms(const Hyperparameters& shape) { return shape.experts != 128; }

// In spite of its name, no_rope_layers has a 1 for each layer with RoPE.
std::vector<int32_t> read_rope_layers(const Json& json, const Hyperparameters& shape) {
  const auto listed = value_or<std::vector<int64_t>>(json, "no_rope_layers", {});
  const int64_t period = read_size(json, "no_rope_layer_interval", kLlama4Period);
  if (!listed.empty()) expect_one_to_a_layer("no_rope_layers", listed.size(), shape.layers);
  std::vector<int32_t> flags(shape.layers);
  for (int64_t i = 0; i < shape.layers; ++i)
    flags[i] = (listed.empty() ? slides_by_period(i, period) : listed[i] != 0) ? 1 : 0;
  return flags;
}

void parse_chunks(const Json& json, const std::vector<int32_t>& has_rope, Config& config) {
  Hyperparameters& shape = config.shape;
  const auto types = read_layer_types(json, shape.layers, "chunked_attention full_attention");
  const std::string key = "attention_chunk_size";
  const bool has_chunks = !json.contains(key) || !json[key].is_null();
  const int64_t size = read_size(json, key, kChunk);
  for (int64_t i = 0; i < shape.layers; ++i) {
    shape.sliding_layers.push_back(types.empty() ? has_chunks && has_rope[i] != 0
                                                 : types[i] == "chunked_attention");
    if (shape.sliding_layers.back()) shape.window = size;
  }
  if (shape.window > 0 && !has_chunks) fail("'layer_types' has chunks, but '", key, "' is null");
  if (shape.window != kChunk) config.warn_that_engines_ignore(concat("'", key, "'"));
  if (shape.window > 0 && !has_period(shape, kLlama4Period))
    config.warn_that_engines_ignore("'layer_types'");
}

void parse_positions(const Json& json, Config& config) {
  const Hyperparameters& shape = config.shape;
  const std::vector<int32_t> has_rope = read_rope_layers(json, shape);
  parse_chunks(json, has_rope, config);
  for (int64_t i = 0; i < shape.layers; ++i) {
    if ((has_rope[i] != 0) == implies_rope(shape, i)) continue;
    config.set(kRopeLayersKey, Value::array(has_rope));
    return config.warn_that_engines_ignore("'no_rope_layers'");
  }
}

void parse_temperature(const Json& json, Config& config) {
  const std::string key = "attn_temperature_tuning";
  // The first configs have a number there.
  if (member(json, key).is_number() ? json[key] == 0 : !value_or(json, key, true)) {
    config.set(kTuningKey, Value::flag(false));
    config.warn_that_engines_ignore(concat("'", key, "'"));
  }
  if (const double weight = read_positive(json, "attn_scale", kTemperatureWeight);
      weight != kTemperatureWeight) {
    config.set(kWeightKey, Value::f32(weight));
    config.warn_that_engines_ignore("'attn_scale'");
  }
  if (const int64_t period = read_size(json, "floor_scale", kTemperaturePeriod);
      period != kTemperaturePeriod) {
    config.set(kPeriodKey, Value::u32(period));
    config.warn_that_engines_ignore("'floor_scale'");
  }
}

// The experts must be in every n-th layer, which is all that a file can say.
int64_t read_expert_step(const Json& json, const Hyperparameters& shape) {
  const int64_t step = read_count(json, "interleave_moe_layer_step", 1);
  if (member(json, "moe_layers").is_null()) return step;
  const auto listed = required<std::vector<int64_t>>(json, "moe_layers");
  if (listed.empty()) return 0;
  const int64_t implied = std::clamp<int64_t>(listed[0], 0, shape.layers) + 1;
  for (int64_t i = 0; i < shape.layers; ++i) {
    if ((std::ranges::count(listed, i) > 0) != ((i + 1) % implied == 0))
      fail("'moe_layers' must name every n-th layer, but does not at layer ", i);
  }
  return implied;
}

void parse_llama4_text(const Json& json, Config& config) {
  parse_decoder(json,
                {.context = 131072,
                 .width = 5120,
                 .layers = 48,
                 .feed_forward = 8192,
                 .heads = 40,
                 .kv_heads = 8,
                 .head_size = 128,
                 .epsilon = 1e-5,
                 .rope_base = 500000},
                config);
  parse_attention_bias(json, config);
  parse_positions(json, config);
  parse_temperature(json, config);
  Hyperparameters& shape = config.shape;
  shape.dense_feed_forward = read_size(json, "intermediate_size_mlp", 16384);
  const int64_t step = read_expert_step(json, shape);
  config.set(kStepKey, Value::u32(step));
  if (step > 0) {
    shape.experts = read_size(json, "num_local_experts", 16);
    shape.experts_used = read_size(json, "num_experts_per_tok", 1);
  }
  const bool norms = value_or(json, "use_qk_norm", true);
  if (norms)
    config.warnings.emplace_back("ik_llama.cpp ignores 'use_qk_norm', so its results will differ");
  if (norms != implies_head_norms(shape)) {
    config.set(kHeadNormKey, Value::flag(norms));
    config.warn_that_engines_ignore("'use_qk_norm'");
  }
}

struct Llama4 : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"llama4_text", parse_llama4_text,
             "for_llm_compressor num_local_experts num_experts_per_tok"}};
  }

  Modules modules(const Layer& layer) const override {
    const Modules dense = {{"feed_forward.gate_proj", "ffn_gate"},
                           {"feed_forward.up_proj", "ffn_up"},
                           {"feed_forward.down_proj", "ffn_down"}};
    const Modules mixture = {
        {"feed_forward.router", "ffn_gate_inp", widened},
        {"feed_forward.experts.#.gate_up_proj", "ffn_gate_exps", first_half, true},
        {"feed_forward.experts.#.gate_up_proj", "ffn_up_exps", second_half, true},
        {"feed_forward.experts.#.down_proj", "ffn_down_exps", nullptr, true},
        {"feed_forward.experts.#.gate_proj", "ffn_gate_exps"},
        {"feed_forward.experts.#.up_proj", "ffn_up_exps"},
        {"feed_forward.shared_expert.gate_proj", "ffn_gate_shexp"},
        {"feed_forward.shared_expert.up_proj", "ffn_up_shexp"},
        {"feed_forward.shared_expert.down_proj", "ffn_down_shexp"}};
    return joined({attention_modules(),
                   {Module{"post_attention_layernorm", "ffn_norm"}},
                   layer.experts > 0 ? mixture : dense});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_decoder_keys(shape, keys, kLlama4Period);
    keys.set(shape.key(kChunkKey), Value::u32(shape.window));
    keys.set(shape.key("feed_forward_length"), Value::u32(shape.dense_feed_forward));
    keys.set(shape.key(kExpertLengthKey), Value::u32(shape.feed_forward));
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    shape.dense_feed_forward = shape.feed_forward;
    shape.feed_forward = keys.integer(shape.key(kExpertLengthKey), 1, kMaxRowWeights);
    read_expert_keys(keys, shape);
    shape.routing = {.gating = Gating::kSigmoid, .normalized = false};
    shape.shared_feed_forward = shape.feed_forward;
    read_attention_keys(keys, shape, kLlama4Period);
    if (keys.find(shape.key(kChunkKey)) != nullptr) return;
    shape.window = kChunk;
    for (int64_t i = 0; i < shape.layers; ++i)
      shape.sliding_layers.push_back(slides_by_period(i, kLlama4Period));
  }

  std::vector<Layer> layers(const Hyperparameters& shape, const Metadata& keys) const override {
    const int64_t step = keys.integer(shape.key(kStepKey), 0, kMaxRowWeights);
    std::vector<int64_t> has_rope;
    if (const std::string key = shape.key(kRopeLayersKey); keys.find(key) != nullptr) {
      has_rope = keys.integers(key, shape.layers);
      expect_one_to_a_layer(key, has_rope.size(), shape.layers);
    }
    const Temperature temperature{
        static_cast<float>(keys.positive_real(shape.key(kWeightKey), kTemperatureWeight)),
        static_cast<int>(
            keys.integer(shape.key(kPeriodKey), 1, kMaxRowWeights, kTemperaturePeriod))};
    std::vector<Layer> all = Architecture::layers(shape, keys);
    for (Layer& layer : all) {
      layer.chunked = layer.window > 0;
      if (has_rope.empty() ? !implies_rope(shape, layer.index) : has_rope[layer.index] == 0) {
        layer.rope.reset();
        if (keys.flag(shape.key(kTuningKey), true)) layer.temperature = temperature;
      }
      if (layer.experts > 0 && step > 0 && (layer.index + 1) % step == 0) continue;
      layer.experts = layer.experts_used = layer.shared_feed_forward = 0;
      layer.feed_forward = shape.dense_feed_forward;
    }
    return all;
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_heads(net, rms_norm(net, "attn_norm", net.residual));
    if (net.layer.rope) {
      const bool norms = net.keys.flag(net.shape.key(kHeadNormKey), implies_head_norms(net.shape));
      for (NodeId* x : {&heads.queries, &heads.keys}) {
        *x = rotate(net, *x, Pairs::kAdjacent);
        if (norms) *x = bare_head_norm(net, *x);
      }
    }
    net.add_to_residual(attend(net, heads));
    const NodeId x = rms_norm(net, "ffn_norm", net.residual);
    if (net.layer.experts == 0) return net.add_to_residual(feed_forward(net, x));
    net.add_to_residual(input_weighted_experts(net, x, choose_experts(net, x)));
    net.add_to_residual(shared_experts(net, x));
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.starts_with("rope_factors") || tensor.ends_with(".bias");
  }
};

}  // namespace

const Architecture* llama4_architecture() {
  static const Llama4 architecture("llama4");
  return &architecture;
}

}  // namespace tileq
