#include "backends/cpu/step.h"

namespace tileq::cpu {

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
  room_bytes = std::max(room_bytes, result.room_bytes());
  return result;
}

Step make_step(const op::Matmul& matmul, const Node& node, Builder& builder) {
  std::shared_ptr<ColumnEnergies>& energies = builder.input_energies[node.inputs[0]];
  if (!energies) energies = std::make_shared<ColumnEnergies>();
  const Multiplier multiplier = builder.multiplier(matmul, node, energies);
  const int64_t spans = checked_product(multiplier.spans(), builder.limits.batch);
  builder.common_bytes = std::max(builder.common_bytes, ActivationBuffer::bytes(spans));
  return [multiplier, input = node.inputs[0]](const Pass& pass) {
    Thread& thread = pass.thread;
    const Operands operands{multiplier.plan(pass.rows),
                            pass.rows,
                            pass.in[0],
                            {thread.common, multiplier.spans() * pass.rows},
                            pass.out,
                            pass.in[1]};
    const Plan& plan = operands.plan;
    if (plan.method != Method::kFloat &&
        (thread.quantized_node != input || thread.quantized_spec != plan.activations)) {
      thread.quantized_node = input;
      thread.quantized_spec = plan.activations;
      multiplier.quantize(operands, thread.worker.queue());
      thread.worker.finish_phase();
    }
    multiplier.multiply(operands, thread.worker.queue(), thread.multiplier_scratch());
    thread.worker.finish_phase();
  };
}

}  // namespace tileq::cpu
