#pragma once

#include "models/checkpoint/config.h"

namespace tileq {

// What transformers takes for the keys that a config leaves out.
struct MixtureDefaults {
  int64_t experts;
  int64_t feed_forward;
  int64_t dense_layers;
  double scale = 1;
  int64_t groups = 1;
  int64_t groups_used = 1;
};

// A mixture in DeepSeek-V3's manner, with sigmoid routing, and its prediction layers. It follows
// parse_sizes.
void parse_grouped_mixture(const Json& json, const MixtureDefaults& defaults, Config& config);

}  // namespace tileq
