// The steps of a mixture of experts. A pair is one token's use of one expert. Pairs are sorted by
// expert, so that each tile is unpacked once for all the tokens that chose it.
#include <algorithm>
#include <utility>

#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

class ExpertsStep {
 public:
  ExpertsStep(const op::Experts& experts, const Node& node, Builder& builder)
      : multiplier_(builder.multiplier({experts.stack, experts.bias}, node,
                                       std::make_shared<ColumnEnergies>())),
        experts_(experts.stack->matrices()),
        used_(builder.nodes[node.inputs[1]].experts_used()),
        sharing_(used_ * multiplier_.columns() / builder.width(node.inputs[0])),
        pair_bytes_(ActivationBuffer::bytes(multiplier_.spans())),
        shares_(builder.options.shares()) {
    Needs& needs = builder.needs;
    needs.token_bytes = std::max(needs.token_bytes, checked_product(used_, pair_bytes_));
    needs.experts = std::max(needs.experts, experts_);
    needs.experts_used = std::max(needs.experts_used, used_);
  }

  void operator()(const Pass& pass) const {
    Team::Worker& worker = pass.thread.worker;
    pass.thread.prepared_node = -1;
    worker.alone(1, [&](int64_t /*item*/) { sort(pass); });
    const int64_t pairs = pass.rows * used_;
    const auto prepare = [&](int64_t position) { gather(pass, position); };
    if (pairs * multiplier_.spans() <= kFewSpans) {
      worker.alone(pairs, prepare);
    } else {
      worker.for_each(pairs, prepare);
    }
    multiply(pass, worker.queue());
  }

 private:
  // One thread rounds this many in about the time of a barrier and of sharing out the rest.
  static constexpr int64_t kFewSpans = 64;

  // The work items are in the order of the nodes that hold their blocks, and then of the experts.
  void multiply(const Pass& pass, const WorkQueue& queue) const {
    const Sorting& sorting = pass.thread.sorting;
    const int64_t segments = std::ssize(sorting.segments);
    const int64_t blocks = multiplier_.blocks();
    int64_t parts = kBlockRowPanels;
    for (const Sorting::Expert& expert : sorting.busy) {
      parts = std::min(
          parts, multiplier_.block_parts(expert.operands.plan, segments * blocks, queue.count));
    }
    queue.take(segments * blocks * parts, [&](int64_t item) {
      const int node = shares_.node_of_block(item / (segments * parts), blocks);
      const int64_t first = shares_.first_block(node, blocks) * parts;
      const int64_t size = shares_.first_block(node + 1, blocks) * parts - first;
      const int64_t own = item - first * segments;
      const Sorting::Segment& segment = sorting.segments[own / size];
      multiplier_.multiply(
          sorting.busy[segment.expert].operands,
          WorkItem::part(first + own % size, parts, segment.first_token, segment.tokens),
          pass.thread.multiplier_scratch());
    });
  }

  void sort(const Pass& pass) const {
    Sorting& s = pass.thread.sorting;
    const auto for_each_pair = [&](const auto& body) {
      for (int64_t token = 0; token < pass.rows; ++token) {
        for (int64_t slot = 0; slot < used_; ++slot)
          body(token * used_ + slot, static_cast<size_t>(pass.in[1][2 * token * used_ + slot]));
      }
    };
    std::ranges::fill(s.ends, 0);
    for_each_pair([&](int64_t /*pair*/, size_t expert) { ++s.ends[expert]; });
    s.busy.clear();
    s.segments.clear();
    for (int32_t expert = 0, first = 0; expert < experts_; ++expert) {
      const int32_t count = std::exchange(s.ends[expert], first);
      if (count > 0) add_expert(pass, expert, first, count);
      first += count;
    }
    for_each_pair([&](int64_t pair, size_t expert) {
      s.pairs[s.ends[expert]++] = static_cast<int32_t>(pair);
    });
  }

  void add_expert(const Pass& pass, int64_t expert, int64_t first, int32_t count) const {
    Sorting& s = pass.thread.sorting;
    const auto most = static_cast<int32_t>(even_part(count, kMaxItemTokens));
    for (int32_t token = 0; token < count; token += most)
      s.segments.push_back(
          {static_cast<int32_t>(s.busy.size()), token, std::min(most, count - token)});
    uint8_t* memory = pass.thread.common + first * pair_bytes_;
    s.busy.push_back({first,
                      {.plan = multiplier_.plan(count),
                       .tokens = count,
                       .activations = {memory, count * multiplier_.spans()},
                       .out = pass.out,
                       .expert = expert,
                       .places = &s.pairs[first]}});
  }

  void gather(const Pass& pass, int64_t position) const {
    const Sorting& sorting = pass.thread.sorting;
    const Sorting::Expert& expert =
        *(std::ranges::upper_bound(sorting.busy, position, {}, &Sorting::Expert::first) - 1);
    multiplier_.prepare(expert.operands, position - expert.first,
                        pass.in[0] + sorting.pairs[position] / sharing_ * multiplier_.columns());
  }

  Multiplier multiplier_;
  int64_t experts_;
  int64_t used_;
  int64_t sharing_;  // How many pairs read each row of the input.
  int64_t pair_bytes_;
  NodeShares shares_;
};

}  // namespace

Sorting::Sorting(const Needs& needs, const Limits& limits) : ends(needs.experts) {
  const int64_t most = limits.batch * needs.experts_used;
  if (most > INT32_MAX) fail(most, " uses of experts are too many for one batch");
  pairs.resize(most);
  busy.reserve(needs.experts);
  segments.reserve(needs.experts + most / kMaxItemTokens);
}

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
