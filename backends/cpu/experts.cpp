// The steps of a mixture of experts.
#include <algorithm>

#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

class ExpertsStep {
 public:
  ExpertsStep(const op::Experts& experts, const Node& node, Builder& builder)
      : multiplier_(builder.multiplier({experts.stack, experts.bias}, node,
                                       std::make_shared<ColumnEnergies>())),
        used_(builder.nodes[node.inputs[1]].experts_used()),
        sharing_(used_ * multiplier_.columns() / builder.width(node.inputs[0])),
        shares_(builder.options.shares()) {
    Needs& needs = builder.needs;
    needs.token_bytes = std::max(
        needs.token_bytes, checked_product(used_, ActivationBuffer::bytes(multiplier_.spans())));
    needs.experts = std::max(needs.experts, experts.stack->matrices());
    needs.experts_used = std::max(needs.experts_used, used_);
  }

  void operator()(const Pass& pass) const {
    Team::Worker& worker = pass.thread.worker;
    pass.thread.prepared_node = -1;
    Sorting& sorting = pass.thread.sorting;
    const int64_t pairs = pass.rows * used_;
    // A token's route is its experts, and then as many weights.
    const auto expert_of = [&](int64_t pair) {
      return static_cast<int64_t>(pass.in[1][pair + pair / used_ * used_]);
    };
    worker.alone(1, [&](int64_t /*item*/) {
      sorting.sort(multiplier_, pairs, expert_of, pass.thread.common, pass.out);
    });
    const auto prepare = [&](int64_t position) {
      const Sorting::Pair pair = sorting[position];
      multiplier_.prepare(pair.operands, pair.token,
                          pass.in[0] + pair.index / sharing_ * multiplier_.columns());
    };
    if (pairs * multiplier_.spans() <= kFewSpans) {
      worker.alone(pairs, prepare);
    } else {
      worker.for_each(pairs, prepare);
    }
    sorting.multiply(multiplier_, shares_, worker.queue(), pass.thread.multiplier_scratch());
  }

 private:
  // One thread rounds this many in about the time of a barrier and of sharing out the rest.
  static constexpr int64_t kFewSpans = 64;

  Multiplier multiplier_;
  int64_t used_;
  int64_t sharing_;  // How many pairs read each row of the input.
  NodeShares shares_;
};

}  // namespace

Step make_step(const op::Experts& experts, const Node& node, Builder& builder) {
  return ExpertsStep(experts, node, builder);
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
