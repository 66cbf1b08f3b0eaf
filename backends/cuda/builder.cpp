#include "backends/cuda/step.h"

namespace tileq::cuda {

Rows Source::rows(const NodeRows& pass) const {
  Rows result = shape.rows;
  result.first = pass.in[input] + first;
  return result;
}

Vectors Source::vectors(const NodeRows& pass) const {
  Vectors result = shape;
  result.rows = rows(pass);
  if (norm) result.norm = norm->view();
  if (angles >= 0) result.rope.angles = pass.in[angles];
  return result;
}

Source Builder::source(const Node& node, int input) {
  Source result{input, width(node.inputs[input])};
  result.shape.rows.stride = result.width;
  if (!node.preludes.contains(input)) return result;
  const Prelude& prelude = node.preludes.at(input);
  result.width = static_cast<int>(prelude.width);
  if (prelude.columns) {
    result.first = static_cast<int>(prelude.columns->first);
    result.shape.rows.count = static_cast<int>(prelude.columns->count);
    result.shape.rows.piece = static_cast<int>(prelude.columns->piece);
  }
  if (prelude.norm) result.norm = norm(*prelude.norm);
  if (prelude.rope) {
    result.angles = static_cast<int>(node.inputs.size()) - 1;
    result.shape.rope = {nullptr, width(node.inputs.back()) / 2, prelude.rope->adjacent_pairs};
    result.shape.turns_first = prelude.turns_first;
  }
  return result;
}

bool Builder::is_routed_next(const Node& node) const {
  const auto id = static_cast<NodeId>(&node - nodes_.data());
  return id + 1 < std::ssize(nodes_) && std::holds_alternative<op::Route>(nodes_[id + 1].op) &&
         nodes_[id + 1].inputs[0] == id;
}

int Builder::operand_name(const Node& node) {
  const std::array<NodeId, 3> key = {
      node.inputs[0], node.preludes.contains(0) ? node.preludes.at(0).origin : -1,
      std::holds_alternative<op::Experts>(node.op) ? node.inputs[1] : -1};
  return operand_names_.try_emplace(key, operand_names_.size() + 1).first->second;
}

size_t Builder::add_host_graph(Graph graph) {
  stops_for_host = true;
  host_graphs_.push_back(std::move(graph));
  return host_graphs_.size() - 1;
}

std::shared_ptr<const Matrix> Builder::matrix(const Weights& weights) {
  std::shared_ptr<Matrix>& held = matrices_[weights];
  if (!held) {
    held = std::make_shared<Matrix>(weights);
    load_order_.push_back(weights);
  }
  return held;
}

std::shared_ptr<const Matrix> Builder::factor(const Weights& weights, int operand) {
  auto result = matrix(weights);
  factors_[operand].push_back(matrices_.at(weights).get());
  return result;
}

std::shared_ptr<const Constants> Builder::constants(std::span<const std::byte> bytes) {
  pending_.push_back({std::make_shared<Constants>(), {bytes.begin(), bytes.end()}});
  return pending_.back().constants;
}

std::shared_ptr<const Constants> Builder::floats(const std::vector<float>& values) {
  return constants(std::as_bytes(std::span(values)));
}

std::shared_ptr<const Constants> Builder::vector(const Tensor* tensor) {
  return floats(finite_vector(tensor));
}

NormWeights Builder::norm(const op::Norm& norm) {
  return {vector(norm.gain), vector(norm.bias), norm.epsilon, norm.centered};
}

std::vector<int64_t> Builder::weight_sizes() const {
  std::vector<int64_t> sizes;
  for (const auto& [weights, matrix] : matrices_) {
    if (placement_.of(weights.tensor) == Place::kDevice) sizes.push_back(matrix->bytes());
  }
  for (const Pending& each : pending_) sizes.push_back(std::ssize(each.values));
  return sizes;
}

cpu::GraphSet Builder::load(Device& device) {
  const int threads = placement_.host.threads;
  for (const Pending& each : pending_) {
    if (each.values.empty()) continue;
    each.constants->memory = device.allocate(std::ssize(each.values));
    device.upload(each.constants->memory.get(), each.values.data(), std::ssize(each.values));
  }
  for (const Weights& weights : load_order_) matrices_[weights]->sample(threads);
  for (const auto& [operand, factors] : factors_) {
    for (size_t i = 0; i < factors.size(); ++i) {
      for (size_t j = 0; j < i; ++j) factors[i]->share_input_with(*factors[j]);
    }
  }
  for (const Weights& weights : load_order_) {
    if (placement_.of(weights.tensor) == Place::kDevice) {
      matrices_[weights]->upload(device, threads);
    } else {
      matrices_[weights]->keep_on_host(device, threads);
    }
  }
  cpu::GraphSet on_host;
  for (const Graph& graph : host_graphs_) on_host.add(graph, placement_.host);
  return on_host;
}

}  // namespace tileq::cuda
