// Qwen3.5, dense and with experts. Its GGUF files have a delta net's value heads in another order
// than its checkpoints: see DeltaHeads::take_turns.
#include "models/architectures/qwen_hybrid.h"
#include "models/checkpoint/columns.h"
#include "models/checkpoint/rope_config.h"

namespace tileq {
namespace {

constexpr std::string_view kIdleKeys =
    "full_attention_interval mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings "
    "norm_topk_prob";

// They divide RoPE's pairs among the axes of an image. For text, all axes have the same position.
void parse_sections(const Json& json, Config& config) {
  Config unused;
  auto sections =
      value_or<std::vector<int32_t>>(rope_parameters(json, unused), "mrope_section", {11, 11, 10});
  if (sections.size() != 3) fail("'mrope_section' has ", sections.size(), " entries, not 3");
  // Other engines deal out the pairs in turn, and leave unturned any that an axis has no room for.
  const auto is_dealt = [&](int64_t axis) {
    const int64_t total = int64_t{sections[0]} + sections[1] + sections[2];
    return total > 0 && sections[axis] == (total + 2 - axis) / 3;
  };
  if (!is_dealt(0) || !is_dealt(1) || !is_dealt(2)) sections = {11, 11, 10};
  sections.push_back(0);
  config.set("rope.dimension_sections", Value::array(sections));
}

void parse_text(const Json& json, Defaults defaults, Config& config) {
  defaults.context = 32768;
  defaults.heads = 16;
  defaults.head_size = 256;
  parse_hybrid(json, defaults, true, config);
  parse_sections(json, config);
  config.tokenizer_class = {"Qwen3_5Tokenizer", true};
}

void parse_dense(const Json& json, Config& config) {
  parse_text(json, {.feed_forward = 12288, .kv_heads = 4}, config);
}

void parse_with_experts(const Json& json, Config& config) {
  parse_text(json, {.width = 2048, .layers = 40, .kv_heads = 2}, config);
  expect_flag(json, "norm_topk_prob", true);
  parse_hybrid_experts(json, 256, 8, config);
}

// For each value head of the file, the checkpoint's.
std::vector<int64_t> source_heads(const DeltaHeads& heads) {
  std::vector<int64_t> sources(heads.value_heads);
  for (int head = 0; head < heads.value_heads; ++head)
    sources[heads.value_head(head / heads.sharing(), head % heads.sharing())] = head;
  return sources;
}

// Each value head has `size` rows, after the `first` that stay.
Tensor with_moved_heads(const Tensor& tensor, const DeltaHeads& heads, int64_t first,
                        int64_t size) {
  expect_rows(tensor, first + heads.value_heads * size);
  return with_rows(tensor, tensor.rows(), [=, sources = source_heads(heads)](int64_t row) {
    return row < first ? row : first + sources[(row - first) / size] * size + (row - first) % size;
  });
}

Tensor by_channel(const Tensor& tensor, const Layer& layer) {
  return with_moved_heads(tensor, layer.delta, 2 * layer.delta.key_width(), layer.delta.value_size);
}

Tensor by_value(const Tensor& tensor, const Layer& layer) {
  return with_moved_heads(tensor, layer.delta, 0, layer.delta.value_size);
}

Tensor by_head(const Tensor& tensor, const Layer& layer) {
  return with_moved_heads(tensor, layer.delta, 0, 1);
}

Tensor by_column(const Tensor& tensor, const Layer& layer) {
  return with_column_pieces(tensor, source_heads(layer.delta));
}

template <Reshape kFirst, Reshape kSecond>
Tensor both(const Tensor& tensor, const Layer& layer) {
  return kSecond(kFirst(tensor, layer), layer);
}

class Qwen35 : public QwenHybrid {
 public:
  Qwen35(std::string_view gguf_name, ModelType type) : QwenHybrid(gguf_name), type_(type) {}

  std::vector<ModelType> model_types() const override { return {type_}; }

  // Four layers of Qwen3.5-9B or of 35B-A3B, whose sizes are the defaults. The latter keeps a
  // quarter of its experts.
  void write_speed_keys(Metadata& keys) const override {
    const Json json = {{"num_hidden_layers", 4},
                       {"num_experts", 64},
                       {"max_position_embeddings", 262144},
                       {"rope_theta", 1e7}};
    Config config;
    config.shape.architecture = this;
    type_.parse(json, config);
    config.shape.write(keys);
    for (const auto& [key, value] : config.own_keys.entries()) keys.set(key, value);
  }

 private:
  Modules delta_modules() const override {
    return {{"linear_attn.in_proj_qkv", "attn_qkv", by_channel},
            {"linear_attn.in_proj_z", "attn_gate", by_value},
            {"linear_attn.in_proj_a", "ssm_alpha", by_head},
            {"linear_attn.in_proj_b", "ssm_beta", by_head},
            {"linear_attn.conv1d", "ssm_conv1d", both<by_channel, widened>},
            parameter("linear_attn.A_log", "ssm_a", both<by_head, decay_rates>),
            parameter("linear_attn.dt_bias", "ssm_dt.bias", by_head),
            {"linear_attn.out_proj", "ssm_out", by_column}};
  }
  DeltaGates gates(Builder& net, NodeId x) const override { return project_gates(net, x); }
  bool heads_take_turns() const override { return true; }

  ModelType type_;
};

}  // namespace

const Architecture* qwen35_architecture() {
  static const Qwen35 architecture("qwen35", {"qwen3_5_text", parse_dense, kIdleKeys});
  return &architecture;
}

const Architecture* qwen35moe_architecture() {
  static const Qwen35 architecture("qwen35moe",
                                   {"qwen3_5_moe_text", parse_with_experts, kIdleKeys});
  return &architecture;
}

}  // namespace tileq
