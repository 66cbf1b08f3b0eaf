// The steps that choose a token's experts.
#include <algorithm>
#include <cmath>

#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

// A NaN ranks last, so that there are always enough different experts.
float rank_of(float value) { return std::isnan(value) ? -INFINITY : value; }

// The indices of the largest, best first. A tie goes to the first.
void find_best(std::span<const float> ranks, std::span<int> best) {
  for (size_t index = 0; index < ranks.size(); ++index) {
    size_t slot = std::min(index, best.size());
    for (; slot > 0 && ranks[index] > ranks[best[slot - 1]]; --slot) {
      if (slot < best.size()) best[slot] = best[slot - 1];
    }
    if (slot < best.size()) best[slot] = static_cast<int>(index);
  }
}

class RouteStep {
 public:
  RouteStep(const op::Route& route, const Node& node, Builder& builder)
      : rule_(route.rule),
        experts_(node.experts),
        bias_(builder.vector(route.bias)),
        scales_(builder.vector(route.scales)) {}

  void operator()(const Pass& pass, int64_t row, std::span<float> out) const {
    auto& scratch = pass.thread.scratch_as<Scratch>();
    const std::span scores(pass.in[0] + row * experts_, experts_);
    const std::span ranks(scratch.ranks.data(), experts_);
    std::ranges::transform(scores, ranks.begin(), rank_of);

    const float largest = std::ranges::max(ranks);
    const bool is_softmax = rule_.gating == Gating::kSoftmax;
    const auto gate = [=](float score) {
      return is_softmax ? std::exp(score - largest) : 1 / (1 + std::exp(-score));
    };
    // Both gatings keep the order of the scores, so most rules need few probabilities.
    const bool ranks_probabilities = !bias_.empty() || rule_.groups > 1;
    float divisor = is_softmax ? 0 : 1;
    if (is_softmax && (ranks_probabilities || !rule_.normalized)) {
      for (const float score : scores) divisor += gate(score);
    }
    for (int64_t i = 0; ranks_probabilities && i < experts_; ++i)
      ranks[i] = rank_of(gate(scores[i]) / divisor + (bias_.empty() ? 0 : bias_[i]));
    if (rule_.groups > 1) keep_best_groups(scratch);

    const size_t used = out.size() / 2;
    const std::span chosen(scratch.best.data(), used);
    find_best(ranks, chosen);
    float total = 0;
    for (size_t slot = 0; slot < used; ++slot)
      total += out[used + slot] = gate(scores[chosen[slot]]);
    if (rule_.normalized) divisor = total + kLeastRoutingSum;
    for (size_t slot = 0; slot < used; ++slot) {
      out[slot] = static_cast<float>(chosen[slot]);
      out[used + slot] =
          out[used + slot] / divisor * rule_.scale * (scales_.empty() ? 1 : scales_[chosen[slot]]);
    }
  }

 private:
  struct Scratch {
    std::array<float, kMaxExperts> ranks;
    std::array<float, kMaxExperts> group_ranks;
    std::array<int, kMaxExperts> best;
  };

  void keep_best_groups(Scratch& scratch) const {
    const int64_t size = experts_ / rule_.groups;
    const auto members = [&](int64_t group) {
      return std::span(&scratch.ranks[group * size], size);
    };
    for (int group = 0; group < rule_.groups; ++group) {
      std::array<int, 2> two{};
      find_best(members(group), two);
      scratch.group_ranks[group] = members(group)[two[0]] + members(group)[two[1]];
    }
    const std::span order(scratch.best.data(), rule_.groups);
    find_best(std::span(scratch.group_ranks.data(), rule_.groups), order);
    for (const int group : order.subspan(rule_.groups_used))
      std::ranges::fill(members(group), -INFINITY);
  }

  RoutingRule rule_;
  int64_t experts_;
  std::vector<float> bias_;
  std::vector<float> scales_;
};

}  // namespace

Step make_step(const op::Route& route, const Node& node, Builder& builder) {
  return for_each_row(node, RouteStep(route, node, builder));
}

Step make_step(const op::GivenRoute& route, const Node& node, Builder& /*builder*/) {
  return for_each_row(
      node, [used = node.experts_used(), experts = static_cast<float>(route.experts)](
                const Pass& pass, int64_t row, std::span<float> out) {
        for (int64_t slot = 0; slot < used; ++slot) {
          const float index = pass.in[0][row * used + slot];
          const bool exists = index >= 0 && index < experts && index == std::floor(index);
          out[slot] = exists ? index : 0;
          out[used + slot] = exists ? pass.in[1][row * used + slot] : 0;
        }
      });
}

}  // namespace tileq::cpu
