#include <algorithm>

#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

// Whether a product may run while the node before it does. That must be another of the same input
// and no other, whose result is read later: else the memory plan might give this one its memory.
bool runs_beside_previous(const Node& node, std::span<const Node> nodes) {
  const auto previous = static_cast<NodeId>(&node - nodes.data()) - 1;
  return node.inputs.size() == 1 && nodes[previous].inputs == node.inputs &&
         std::holds_alternative<op::Matmul>(nodes[previous].op) &&
         std::ranges::any_of(nodes.subspan(previous), [&](const Node& reader) {
           return std::ranges::count(reader.inputs, previous) > 0;
         });
}

void prepare_all(const Multiplier& multiplier, const Operands& operands, const float* x,
                 Team::Worker& worker) {
  constexpr int64_t kItemSpans = 16;
  const int64_t parts = ceil_div(multiplier.spans(), kItemSpans);
  worker.for_each(operands.tokens * parts, [&](int64_t item) {
    const int64_t token = item / parts;
    multiplier.prepare(operands, token, x + token * multiplier.columns(), item % parts * kItemSpans,
                       kItemSpans);
  });
}

}  // namespace

Multiplier Builder::multiplier(const op::Matmul& first, const Node& node,
                               const std::shared_ptr<ColumnEnergies>& energies) {
  std::vector<Factor> factors;
  const auto load = [&](const op::Matmul& matmul) {
    energies->lower_to({*matmul.matrix, options.threads});
    factors.push_back({matrix(*matmul.matrix), vector(matmul.bias)});
  };
  load(first);
  if (node.second) load(*node.second);
  Multiplier result(std::move(factors), energies, node.finish, options, first.sensitive);
  needs.room_bytes = std::max(needs.room_bytes, result.room_bytes());
  return result;
}

Step make_step(const op::Matmul& matmul, const Node& node, Builder& builder) {
  std::shared_ptr<ColumnEnergies>& energies = builder.input_energies[node.inputs[0]];
  if (!energies) energies = std::make_shared<ColumnEnergies>();
  const Multiplier multiplier = builder.multiplier(matmul, node, energies);
  builder.needs.token_bytes =
      std::max(builder.needs.token_bytes, ActivationBuffer::bytes(multiplier.spans()));
  return [multiplier, input = node.inputs[0],
          is_beside = runs_beside_previous(node, builder.nodes)](const Pass& pass) {
    Thread& thread = pass.thread;
    const Operands operands{multiplier.plan(pass.rows),
                            pass.rows,
                            {thread.common, multiplier.spans() * pass.rows},
                            pass.out,
                            pass.in[1]};
    const ActivationSpec& spec = operands.plan.activations;
    const bool is_prepared = thread.prepared_node == input && thread.prepared_spec == spec;
    if (!is_prepared) prepare_all(multiplier, operands, pass.in[0], thread.worker);
    thread.prepared_node = input;
    thread.prepared_spec = spec;
    multiplier.multiply(
        operands, is_prepared && is_beside ? thread.worker.queue_beside() : thread.worker.queue(),
        thread.multiplier_scratch());
  };
}

}  // namespace tileq::cpu
