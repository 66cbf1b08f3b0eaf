// Qwen3-Next. Its checkpoints group a delta net's projections by key head.
#include <algorithm>

#include "models/architectures/qwen_hybrid.h"

namespace tileq {
namespace {

void parse_qwen3_next(const Json& json, Config& config) {
  parse_hybrid(
      json,
      {.context = 32768, .width = 2048, .layers = 48, .heads = 16, .kv_heads = 2, .head_size = 256},
      false, config);
  parse_hybrid_experts(json, 512, 10, config);
  config.tokenizer_class.fallback = "Qwen2Tokenizer";
  // GGUF has no keys for layers without experts.
  expect_number(json, "decoder_sparse_step", 1);
  if (!value_or<std::vector<int64_t>>(json, "mlp_only_layers", {}).empty())
    fail("'mlp_only_layers' must be empty");
  config.shape.routing.normalized = value_or(json, "norm_topk_prob", true);
  if (!config.shape.routing.normalized) {
    config.warnings.emplace_back(
        "other engines take 'norm_topk_prob' to be true, so their results will differ");
  }
}

// in_proj_qkvz has, for each key head in turn, its query, its key, its values and their gates.
struct Grouping {
  Grouping(const Tensor& tensor, const DeltaHeads& heads)
      : key(heads.key_size), values(heads.sharing() * heads.value_size) {
    expect_rows(tensor, heads.width() + heads.value_width());
  }

  // Row `row` of the part that has `count` rows of each key head, from `first`.
  int64_t source(int64_t first, int64_t count, int64_t row) const {
    return row / count * 2 * (key + values) + first + row % count;
  }

  int64_t key;
  int64_t values;
};

Tensor queries_keys_and_values(const Tensor& tensor, const Layer& layer) {
  const Grouping group(tensor, layer.delta);
  return with_rows(tensor, layer.delta.width(),
                   [group, width = layer.delta.key_width()](int64_t row) {
                     const int64_t part = std::min<int64_t>(row / width, 2);
                     return group.source(part * group.key, part < 2 ? group.key : group.values,
                                         row - part * width);
                   });
}

Tensor output_gates(const Tensor& tensor, const Layer& layer) {
  const Grouping group(tensor, layer.delta);
  return with_rows(tensor, layer.delta.value_width(), [group](int64_t row) {
    return group.source(2 * group.key + group.values, group.values, row);
  });
}

class Qwen3Next : public QwenHybrid {
 public:
  using QwenHybrid::QwenHybrid;

  std::vector<ModelType> model_types() const override {
    return {{"qwen3_next", parse_qwen3_next, "full_attention_interval"}};
  }

 private:
  Modules delta_modules() const override {
    return {{"linear_attn.in_proj_qkvz", "attn_qkv", queries_keys_and_values},
            {"linear_attn.in_proj_qkvz", "attn_gate", output_gates},
            {"linear_attn.in_proj_ba", "ssm_ba"},
            {"linear_attn.conv1d", "ssm_conv1d", widened},
            parameter("linear_attn.A_log", "ssm_a", decay_rates),
            parameter("linear_attn.dt_bias", "ssm_dt.bias"),
            {"linear_attn.out_proj", "ssm_out"}};
  }
  DeltaGates gates(Builder& net, NodeId x) const override { return project_grouped_gates(net, x); }
  bool heads_take_turns() const override { return false; }
};

}  // namespace

const Architecture* qwen3next_architecture() {
  static const Qwen3Next architecture("qwen3next");
  return &architecture;
}

}  // namespace tileq
