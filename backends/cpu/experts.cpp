// The steps of a mixture of experts. A pair is one token's use of one expert. Pairs are sorted by
// expert, so that each tile is unpacked once for all the tokens that chose it.
#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

// The pairs of one expert, which are consecutive once sorted.
struct Group {
  int64_t first = 0;
  Operands operands;
};

struct Segment {
  int32_t group;
  int32_t first_token;
  int32_t tokens;
};

class ExpertsStep {
 public:
  ExpertsStep(const op::Experts& experts, const Node& node, Builder& builder)
      : multiplier_(builder.multiplier({experts.stack}, node, std::make_shared<ColumnEnergies>())),
        experts_(experts.stack->matrices()),
        used_(builder.nodes[node.inputs[1]].experts_used()),
        sharing_(used_ * multiplier_.columns() / builder.width(node.inputs[0])),
        pair_bytes_(multiplier_.plan(1).method == Method::kFloat
                        ? round_up(multiplier_.columns() * int64_t{sizeof(float)}, 64)
                        : ActivationBuffer::bytes(multiplier_.spans())),
        sorting_(std::make_shared<Sorting>()) {
    const int64_t pairs = builder.limits.batch * used_;
    if (pairs > INT32_MAX) fail(pairs, " uses of experts are too many for one batch");
    builder.common_bytes = std::max(builder.common_bytes, checked_product(pairs, pair_bytes_));
    sorting_->ends.resize(experts_);
    sorting_->pairs.resize(pairs);
    sorting_->groups.reserve(experts_);
    sorting_->segments.reserve(experts_ + pairs / kMaxItemTokens);
  }

  void operator()(const Pass& pass) const {
    Thread& thread = pass.thread;
    thread.quantized_node = -1;
    thread.worker.for_each(1, [&](int64_t /*item*/) { sort(pass); });
    thread.worker.for_each(pass.rows * used_, [&](int64_t position) { gather(pass, position); });
    const int64_t blocks = multiplier_.blocks();
    thread.worker.for_each(std::ssize(sorting_->segments) * blocks, [&](int64_t item) {
      const Segment& segment = sorting_->segments[item / blocks];
      multiplier_.multiply(sorting_->groups[segment.group].operands,
                           WorkItem{item % blocks, 1, segment.first_token, segment.tokens},
                           thread.multiplier_scratch());
    });
  }

 private:
  // Of the current run. The vectors never outgrow what was reserved.
  struct Sorting {
    std::vector<int32_t> ends;   // Of each expert's pairs.
    std::vector<int32_t> pairs;  // token * used + slot.
    std::vector<Group> groups;   // Of the experts that have any.
    std::vector<Segment> segments;
  };

  void sort(const Pass& pass) const {
    Sorting& s = *sorting_;
    const auto for_each_pair = [&](const auto& body) {
      for (int64_t token = 0; token < pass.rows; ++token) {
        for (int64_t slot = 0; slot < used_; ++slot)
          body(token * used_ + slot, static_cast<size_t>(pass.in[1][2 * token * used_ + slot]));
      }
    };
    std::ranges::fill(s.ends, 0);
    for_each_pair([&](int64_t /*pair*/, size_t expert) { ++s.ends[expert]; });
    s.groups.clear();
    s.segments.clear();
    for (int32_t expert = 0, first = 0; expert < experts_; ++expert) {
      const int32_t count = std::exchange(s.ends[expert], first);
      if (count > 0) add_group(pass, expert, first, count);
      first += count;
    }
    for_each_pair([&](int64_t pair, size_t expert) {
      s.pairs[s.ends[expert]++] = static_cast<int32_t>(pair);
    });
  }

  void add_group(const Pass& pass, int64_t expert, int64_t first, int32_t count) const {
    Sorting& s = *sorting_;
    const auto most = static_cast<int32_t>(even_part(count, kMaxItemTokens));
    for (int32_t token = 0; token < count; token += most)
      s.segments.push_back(
          {static_cast<int32_t>(s.groups.size()), token, std::min(most, count - token)});
    uint8_t* memory = pass.thread.common + first * pair_bytes_;
    s.groups.push_back({first,
                        {.plan = multiplier_.plan(count),
                         .tokens = count,
                         .x = reinterpret_cast<float*>(memory),
                         .quantized = {memory, count * multiplier_.spans()},
                         .out = pass.out,
                         .expert = expert,
                         .places = &s.pairs[first]}});
  }

  void gather(const Pass& pass, int64_t position) const {
    const Group& group =
        *(std::ranges::upper_bound(sorting_->groups, position, {}, &Group::first) - 1);
    const int64_t columns = multiplier_.columns();
    const int64_t token = position - group.first;
    const float* row = pass.in[0] + sorting_->pairs[position] / sharing_ * columns;
    if (group.operands.plan.method != Method::kFloat)
      return multiplier_.quantize(group.operands, token, row);
    auto* rows = reinterpret_cast<float*>(pass.thread.common + group.first * pair_bytes_);
    std::copy_n(row, columns, rows + token * columns);
  }

  Multiplier multiplier_;
  int64_t experts_;
  int64_t used_;
  int64_t sharing_;  // How many pairs read each row of the input.
  int64_t pair_bytes_;
  std::shared_ptr<Sorting> sorting_;
};

// A NaN ranks last, so that there are always `used` different experts.
void route_token(std::span<const float> scores, std::span<float> chosen,
                 std::span<float> routing_weights) {
  const auto rank_of = [](float score) { return std::isnan(score) ? -INFINITY : score; };
  const size_t used = chosen.size();
  for (size_t expert = 0; expert < scores.size(); ++expert) {
    size_t slot = std::min(expert, used);
    for (; slot > 0 && rank_of(scores[expert]) > rank_of(routing_weights[slot - 1]); --slot) {
      if (slot == used) continue;
      chosen[slot] = chosen[slot - 1];
      routing_weights[slot] = routing_weights[slot - 1];
    }
    if (slot == used) continue;
    chosen[slot] = static_cast<float>(expert);
    routing_weights[slot] = scores[expert];
  }
  const float best = routing_weights[0];
  float total = 0;
  for (float& routing_weight : routing_weights)
    total += routing_weight = std::exp(routing_weight - best);
  for (float& routing_weight : routing_weights) routing_weight /= total;
}

}  // namespace

Step make_step(const op::Experts& experts, const Node& node, Builder& builder) {
  return ExpertsStep(experts, node, builder);
}

Step make_step(const op::Route& route, const Node& node, Builder& builder) {
  return for_each_row(node, [used = route.used, experts = builder.width(node.inputs[0])](
                                const Pass& pass, int64_t row, std::span<float> out) {
    route_token(std::span(pass.in[0] + row * experts, experts), out.first(used), out.last(used));
  });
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

Step make_step(const op::Blend& /*blend*/, const Node& node, Builder& builder) {
  return for_each_row(node, [used = builder.nodes[node.inputs[1]].experts_used()](
                                const Pass& pass, int64_t row, std::span<float> out) {
    std::ranges::fill(out, 0.0F);
    for (int64_t slot = 0; slot < used; ++slot) {
      const float routing_weight = pass.in[1][(2 * row + 1) * used + slot];
      const float* x = pass.in[0] + (row * used + slot) * std::ssize(out);
      for (size_t j = 0; j < out.size(); ++j) out[j] += routing_weight * x[j];
    }
  });
}

}  // namespace tileq::cpu
