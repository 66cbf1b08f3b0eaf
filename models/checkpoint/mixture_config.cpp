#include "models/checkpoint/mixture_config.h"

namespace tileq {
namespace {

void parse_groups(const Json& json, const MixtureDefaults& defaults, Config& config) {
  Hyperparameters& shape = config.shape;
  const int64_t groups = read_size(json, "n_group", defaults.groups);
  const int64_t used = read_size(json, "topk_group", defaults.groups_used);
  if (used > groups) fail("'topk_group' is ", used, ", but 'n_group' is only ", groups);
  if (used == groups) return;
  shape.routing.groups = static_cast<int>(groups);
  shape.routing.groups_used = static_cast<int>(used);
  config.warnings.emplace_back(
      "ik_llama.cpp ignores 'n_group' in choosing experts, so its results will differ");
}

}  // namespace

void parse_grouped_mixture(const Json& json, const MixtureDefaults& defaults, Config& config) {
  Hyperparameters& shape = config.shape;
  shape.dense_layers = read_count(json, "first_k_dense_replace", defaults.dense_layers);
  shape.dense_feed_forward = shape.feed_forward;
  shape.experts =
      read_size(json, spelling(json, "n_routed_experts", "num_local_experts"), defaults.experts);
  shape.experts_used = read_size(json, "num_experts_per_tok", 8);
  shape.feed_forward = read_size(json, "moe_intermediate_size", defaults.feed_forward);
  shape.shared_feed_forward = shape.feed_forward * read_count(json, "n_shared_experts", 1);
  shape.prediction_layers =
      read_count(json, spelling(json, "num_mtp_layers", "num_nextn_predict_layers"), 1);

  // Only the publishers' own code reads these three.
  expect_name(json, "scoring_func", "sigmoid");
  expect_name(json, "topk_method", "noaux_tc");
  expect_number(json, "moe_layer_freq", 1);
  shape.routing = {
      .gating = Gating::kSigmoid,
      // Null, unlike absence, is false.
      .normalized = value_or(json, "norm_topk_prob", !json.contains("norm_topk_prob")),
      .scale = static_cast<float>(read_positive(json, "routed_scaling_factor", defaults.scale))};
  parse_groups(json, defaults, config);
}

}  // namespace tileq
