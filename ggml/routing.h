#pragma once

namespace tileq {

// What turns a router's scores into probabilities. The numbers are GGUF's.
enum class Gating { kSoftmax = 1, kSigmoid = 2 };

// How op::Route chooses experts and weighs them. Device code includes this file, so it includes
// nothing.
struct RoutingRule {
  Gating gating = Gating::kSoftmax;
  bool normalized = true;  // The chosen probabilities are divided by their sum,
  float scale = 1;         // and then multiplied by this.
  // The experts form equal groups, each as good as the sum of its best two. A token chooses only
  // from its `groups_used` best groups.
  int groups = 1;
  int groups_used = 1;

  bool operator==(const RoutingRule&) const = default;
};

// Added to a sum of chosen probabilities, all of which may be zero.
inline constexpr float kLeastRoutingSum = 1e-20F;

}  // namespace tileq
