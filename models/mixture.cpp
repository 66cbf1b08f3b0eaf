#include "models/mixture.h"

#include <algorithm>

#include "ggml/ops.h"

namespace tileq {

void read_mixture_keys(const Metadata& keys, Hyperparameters& shape, Gating usual) {
  read_expert_keys(keys, shape);
  if (shape.experts == 0) return;
  const auto count = [&](std::string_view name, int64_t most) {
    return static_cast<int>(keys.integer(shape.key(name), 0, most, 0));
  };
  shape.dense_layers = count("leading_dense_block_count", kMaxRowWeights);
  shape.dense_feed_forward = shape.feed_forward;
  shape.feed_forward = keys.integer(shape.key(kExpertLengthKey), 1, kMaxRowWeights);
  shape.shared_feed_forward = shape.feed_forward * count("expert_shared_count", kMaxExperts);

  // Other engines take a zero in any of these for a key that is absent.
  RoutingRule& rule = shape.routing;
  const int gating = count("expert_gating_func", static_cast<int>(Gating::kSigmoid));
  rule.gating = gating == 0 ? usual : static_cast<Gating>(gating);
  rule.normalized = keys.flag(shape.key("expert_weights_norm"), false);
  rule.scale =
      static_cast<float>(keys.positive_unless_zero(shape.key("expert_weights_scale")).value_or(1));
  rule.groups = std::max(1, count("expert_group_count", kMaxExperts));
  if (rule.groups > 1) {
    rule.groups_used =
        static_cast<int>(keys.integer(shape.key("expert_group_used_count"), 1, rule.groups));
  }
}

void write_mixture_keys(const Hyperparameters& shape, Metadata& keys) {
  if (shape.experts == 0) return;
  const auto set = [&](std::string_view name, Value value) {
    keys.set(shape.key(name), std::move(value));
  };
  const RoutingRule& rule = shape.routing;
  set("leading_dense_block_count", Value::u32(shape.dense_layers));
  set("feed_forward_length", Value::u32(shape.dense_feed_forward));
  set(kExpertLengthKey, Value::u32(shape.feed_forward));
  set("expert_shared_count", Value::u32(shape.shared_feed_forward / shape.feed_forward));
  set("expert_gating_func", Value::u32(static_cast<int>(rule.gating)));
  set("expert_weights_norm", Value::flag(rule.normalized));
  set("expert_weights_scale", Value::f32(rule.scale));
  set("expert_group_count", Value::u32(rule.groups));
  set("expert_group_used_count", Value::u32(rule.groups_used));
}

}  // namespace tileq
