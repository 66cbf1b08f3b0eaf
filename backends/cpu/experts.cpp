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
        pair_bytes_(multiplier_.plan(1).method == Method::kFloat
                        ? round_up(multiplier_.columns() * int64_t{sizeof(float)}, 64)
                        : ActivationBuffer::bytes(multiplier_.spans())) {
    Needs& needs = builder.needs;
    needs.token_bytes = std::max(needs.token_bytes, checked_product(used_, pair_bytes_));
    needs.experts = std::max(needs.experts, experts_);
    needs.experts_used = std::max(needs.experts_used, used_);
  }

  void operator()(const Pass& pass) const {
    Thread& thread = pass.thread;
    const Sorting& sorting = thread.sorting;
    thread.quantized_node = -1;
    thread.worker.for_each(1, [&](int64_t /*item*/) { sort(pass); });
    thread.worker.for_each(pass.rows * used_, [&](int64_t position) { gather(pass, position); });
    const int64_t blocks = multiplier_.blocks();
    thread.worker.for_each(std::ssize(sorting.segments) * blocks, [&](int64_t item) {
      const Sorting::Segment& segment = sorting.segments[item / blocks];
      multiplier_.multiply(sorting.busy[segment.expert].operands,
                           WorkItem{item % blocks, 1, segment.first_token, segment.tokens},
                           thread.multiplier_scratch());
    });
  }

 private:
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
                       .x = reinterpret_cast<float*>(memory),
                       .quantized = {memory, count * multiplier_.spans()},
                       .out = pass.out,
                       .expert = expert,
                       .places = &s.pairs[first]}});
  }

  void gather(const Pass& pass, int64_t position) const {
    const Sorting& sorting = pass.thread.sorting;
    const Sorting::Expert& expert =
        *(std::ranges::upper_bound(sorting.busy, position, {}, &Sorting::Expert::first) - 1);
    const int64_t columns = multiplier_.columns();
    const int64_t token = position - expert.first;
    const float* row = pass.in[0] + sorting.pairs[position] / sharing_ * columns;
    if (expert.operands.plan.method != Method::kFloat)
      return multiplier_.quantize(expert.operands, token, row);
    auto* rows = reinterpret_cast<float*>(pass.thread.common + expert.first * pair_bytes_);
    std::copy_n(row, columns, rows + token * columns);
  }

  Multiplier multiplier_;
  int64_t experts_;
  int64_t used_;
  int64_t sharing_;  // How many pairs read each row of the input.
  int64_t pair_bytes_;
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
