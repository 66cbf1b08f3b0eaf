#include "models/architectures/qwen_hybrid.h"

#include <algorithm>
#include <cmath>

#include "models/blocks/blocks.h"

namespace tileq {
namespace {

constexpr int64_t kUsualInterval = 4;
constexpr std::string_view kIntervalKey = "full_attention_interval";
constexpr std::string_view kRecurrentKey = "attention.recurrent_layers";
constexpr std::string_view kTapsKey = "ssm.conv_kernel";
constexpr std::string_view kKeySizeKey = "ssm.state_size";
constexpr std::string_view kKeyHeadsKey = "ssm.group_count";
constexpr std::string_view kValueHeadsKey = "ssm.time_step_rank";
constexpr std::string_view kValueWidthKey = "ssm.inner_size";
constexpr std::string_view kSharedLengthKey = "expert_shared_feed_forward_length";
constexpr std::string_view kNormalizedKey = "expert_weights_norm";

// For each layer, whether it is recurrent.
using Pattern = std::vector<bool>;

// They lie where other families have their sliding windows.
Pattern periodic(int64_t layers, int64_t interval) {
  Pattern pattern(layers);
  for (int64_t layer = 0; layer < layers; ++layer)
    pattern[layer] = slides_by_period(layer, interval);
  return pattern;
}

Pattern parse_pattern(const Json& json, int64_t layers) {
  const auto types = read_layer_types(json, layers, "linear_attention full_attention");
  if (types.empty())
    return periodic(layers, read_size(json, "full_attention_interval", kUsualInterval));
  Pattern pattern;
  for (const std::string& type : types) pattern.push_back(type == "linear_attention");
  return pattern;
}

void parse_layer_types(const Json& json, bool ik_reads_interval, Config& config) {
  const int64_t layers = config.shape.layers;
  const Pattern pattern = parse_pattern(json, layers);
  const int64_t interval = std::find(pattern.begin(), pattern.end(), false) - pattern.begin() + 1;
  config.set(kIntervalKey, Value::u32(interval));
  if (pattern != periodic(layers, interval)) {
    std::vector<Value> flags;
    for (const bool is_recurrent : pattern) flags.push_back(Value::flag(is_recurrent));
    config.set(kRecurrentKey, Value::array(ValueType::kBool, flags));
  }
  if (pattern != periodic(layers, ik_reads_interval ? interval : kUsualInterval)) {
    config.warnings.emplace_back(
        "ik_llama.cpp expects full attention in other layers than config.json names, so it cannot "
        "load this model");
  }
}

void parse_delta_net(const Json& json, Config& config) {
  const auto size = [&](const char* key, int64_t usual, int64_t least, int64_t most) {
    const int64_t value = value_or(json, key, usual);
    if (value < least || value > most)
      fail("'", key, "' is ", value, ", but must be from ", least, " to ", most);
    return value;
  };
  const int64_t key_heads = size("linear_num_key_heads", 16, 1, kMaxDeltaHeads);
  const int64_t value_heads = size("linear_num_value_heads", 32, 1, kMaxDeltaHeads);
  const int64_t key_size = size("linear_key_head_dim", 128, 1, kMaxDeltaHeadSize);
  const int64_t value_size = size("linear_value_head_dim", 128, 1, kMaxDeltaHeadSize);
  if (value_heads % key_heads != 0)
    fail("'linear_num_value_heads' must be a multiple of 'linear_num_key_heads'");
  config.set(kTapsKey, Value::u32(size("linear_conv_kernel_dim", 4, 2, kMaxConvolutionTaps)));
  config.set(kKeySizeKey, Value::u32(key_size));
  config.set(kKeyHeadsKey, Value::u32(key_heads));
  config.set(kValueHeadsKey, Value::u32(value_heads));
  config.set(kValueWidthKey, Value::u32(value_heads * value_size));
  if (key_size != value_size) {
    config.warnings.emplace_back(
        "other engines cannot run a model whose 'linear_key_head_dim' and 'linear_value_head_dim' "
        "differ");
  }
}

Pattern read_pattern(const Metadata& keys, const Hyperparameters& shape) {
  const std::string key = shape.key(kRecurrentKey);
  const Value* listed = keys.find(key);
  if (listed == nullptr) {
    return periodic(shape.layers,
                    keys.integer(shape.key(kIntervalKey), 1, kMaxRowWeights, kUsualInterval));
  }
  Pattern pattern;
  concerning("key " + key, [&] {
    const int64_t blocks = shape.layers + shape.prediction_layers;
    for (const Value& flag : listed->elements(blocks)) pattern.push_back(flag.as_flag());
    if (std::ssize(pattern) < shape.layers)
      fail("it has ", pattern.size(), " entries, for ", shape.layers, " layers");
  });
  return pattern;
}

DeltaHeads read_heads(const Metadata& keys, const Hyperparameters& shape) {
  const auto size = [&](std::string_view key, int64_t most) {
    return static_cast<int>(keys.integer(shape.key(key), 1, most));
  };
  DeltaHeads heads{.key_heads = size(kKeyHeadsKey, kMaxDeltaHeads),
                   .value_heads = size(kValueHeadsKey, kMaxDeltaHeads),
                   .key_size = size(kKeySizeKey, kMaxDeltaHeadSize)};
  const int value_width = size(kValueWidthKey, heads.value_heads * kMaxDeltaHeadSize);
  heads.value_size = value_width / heads.value_heads;
  if (heads.value_width() != value_width || heads.value_heads % heads.key_heads != 0) {
    fail(shape.key(kValueWidthKey), ", ", shape.key(kValueHeadsKey), " and ",
         shape.key(kKeyHeadsKey), " are ", value_width, ", ", heads.value_heads, " and ",
         heads.key_heads, ", but each must be a multiple of the next");
  }
  return heads;
}

// The checkpoint has a matrix of one row.
Tensor as_vector(const Tensor& matrix, const Layer& /*layer*/) {
  expect_rows(matrix, 1);
  return tensor_in_memory(matrix.name, {matrix.columns()}, matrix.decode(0, 1));
}

// attn_q has each head's query, and then the gate of its output.
NodeId gated_attention(Builder& net, NodeId x) {
  const int64_t size = net.layer.head_size;
  Heads heads = project_heads(net, x, net.layer.heads * 2 * size);
  const NodeId gate = net.graph.columns({size, size, 2 * size}, heads.queries);
  heads.queries = net.graph.columns({0, size, 2 * size}, heads.queries);
  heads.queries = rotate(net, head_norm(net, "attn_q_norm", heads.queries));
  heads.keys = rotate(net, head_norm(net, "attn_k_norm", heads.keys));
  const NodeId gated = net.graph.map({Function::kSigmoidGate}, gate, attention(net, heads));
  return net.linear("attn_output", needed_rows(net, gated), net.shape.width);
}

NodeId mixture(Builder& net, NodeId x) {
  const NodeId shared = net.graph.gate_rows(
      {net.tensor("ffn_gate_inp_shexp.weight", {net.shape.width})}, x, shared_experts(net, x));
  return net.graph.add(routed_experts(net, x, choose_experts(net, x)), shared);
}

}  // namespace

void parse_hybrid(const Json& json, const Defaults& defaults, bool ik_reads_interval,
                  Config& config) {
  parse_decoder(json, defaults, config, 0.25);
  parse_attention_bias(json, config);
  // transformers has no other settings of these, but the publisher's code does.
  expect_flag(json, "attn_output_gate", true);
  expect_name(json, "output_gate_type", kSiluNames);
  parse_delta_net(json, config);
  parse_layer_types(json, ik_reads_interval, config);
}

void parse_hybrid_experts(const Json& json, int64_t experts, int64_t used, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.experts = read_size(json, "num_experts", experts);
  shape.experts_used = read_size(json, "num_experts_per_tok", used);
  shape.feed_forward = read_size(json, "moe_intermediate_size", 512);
  shape.shared_feed_forward = read_size(json, "shared_expert_intermediate_size", 512);
}

void expect_rows(const Tensor& tensor, int64_t rows) {
  if (tensor.rows() != rows)
    fail("it has ", tensor.rows(), " rows, but the model's settings call for ", rows);
}

Tensor decay_rates(const Tensor& logarithms, const Layer& /*layer*/) {
  std::vector<float> values = logarithms.decode(0, logarithms.rows());
  for (float& value : values) value = -std::exp(value);
  return tensor_in_memory(logarithms.name, logarithms.shape, values);
}

TensorNames QwenHybrid::tensor_names() const {
  return {.after_layers = {{"norm", "output_norm", plus_one}, {"lm_head", "output"}},
          .ignored = {"mtp."}};
}

Modules QwenHybrid::modules(const Layer& layer) const {
  Modules all = layer.is_recurrent() ? joined({{Module{"input_layernorm", "attn_norm"}},
                                               delta_modules(),
                                               {Module{"linear_attn.norm", "ssm_norm"}}})
                                     : attention_modules(head_norm_modules());
  all = joined({all, feed_forward_modules(layer, "post_attention_norm")});
  if (layer.experts > 0) all.push_back({"mlp.shared_expert_gate", "ffn_gate_inp_shexp", as_vector});
  for (Module& module : all) {
    if (module.gguf.ends_with("_norm") && module.gguf != "ssm_norm") module.reshape = plus_one;
  }
  return all;
}

void QwenHybrid::write_keys(const Hyperparameters& shape, Metadata& keys) const {
  write_decoder_keys(shape, keys, kNoneSlides);
  if (shape.experts == 0) return;
  keys.set(shape.key(kExpertLengthKey), Value::u32(shape.feed_forward));
  keys.set(shape.key(kSharedLengthKey), Value::u32(shape.shared_feed_forward));
  if (!shape.routing.normalized) keys.set(shape.key(kNormalizedKey), Value::flag(false));
}

void QwenHybrid::read_keys(const Metadata& keys, Hyperparameters& shape) const {
  read_expert_keys(keys, shape);
  read_size_keys(keys, shape, shape.experts > 0 ? kExpertLengthKey : "feed_forward_length");
  read_attention_keys(keys, shape, kNoneSlides);
  if (shape.experts == 0) return;
  shape.shared_feed_forward =
      keys.integer(shape.key(kSharedLengthKey), 1, kMaxRowWeights, shape.feed_forward);
  shape.routing.normalized = keys.flag(shape.key(kNormalizedKey), true);
}

std::vector<Layer> QwenHybrid::layers(const Hyperparameters& shape, const Metadata& keys) const {
  const Pattern pattern = read_pattern(keys, shape);
  DeltaHeads heads = read_heads(keys, shape);
  heads.take_turns = heads_take_turns();
  const int64_t taps = keys.integer(shape.key(kTapsKey), 2, kMaxConvolutionTaps);
  std::vector<Layer> all = Architecture::layers(shape, keys);
  for (Layer& layer : all) {
    if (!pattern[layer.index]) continue;
    layer.delta = heads;
    layer.convolution_taps = taps;
    layer.rope.reset();
  }
  return all;
}

void QwenHybrid::add_layer(Builder& net) const {
  NodeId x = rms_norm(net, "attn_norm", net.residual);
  net.add_to_residual(net.layer.is_recurrent() ? delta_net(net, x, gates(net, x))
                                               : gated_attention(net, x));
  x = rms_norm(net, "post_attention_norm", net.residual);
  net.add_to_residual(net.layer.experts > 0 ? mixture(net, x) : feed_forward(net, x));
}

// Both have one size for a delta net's keys and values.
bool QwenHybrid::runs_in(Engine /*engine*/, const Metadata& keys) const {
  const DeltaHeads heads = read_heads(keys, Hyperparameters::read(keys));
  return heads.key_size == heads.value_size;
}

bool QwenHybrid::engines_refuse(std::string_view tensor) const {
  return tensor.starts_with("rope_") || tensor.ends_with("attn_output.bias");
}

}  // namespace tileq
