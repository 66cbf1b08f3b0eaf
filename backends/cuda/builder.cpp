#include "backends/cuda/step.h"

namespace tileq::cuda {

std::shared_ptr<const Matrix> Builder::matrix(const Tensor& tensor) {
  std::shared_ptr<Matrix>& held = matrices_[&tensor];
  if (!held) {
    held = std::make_shared<Matrix>(tensor);
    load_order_.push_back(&tensor);
  }
  return held;
}

std::shared_ptr<const Matrix> Builder::factor(const Tensor& tensor, NodeId input) {
  auto result = matrix(tensor);
  factors_[input].push_back(matrices_.at(&tensor).get());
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

std::vector<int64_t> Builder::weight_sizes() const {
  std::vector<int64_t> sizes;
  for (const auto& [tensor, matrix] : matrices_) sizes.push_back(matrix->bytes());
  for (const Pending& each : pending_) sizes.push_back(std::ssize(each.values));
  return sizes;
}

void Builder::load(Device& device, int threads) {
  for (const Pending& each : pending_) {
    if (each.values.empty()) continue;
    each.constants->memory = device.allocate(std::ssize(each.values));
    device.upload(each.constants->memory.get(), each.values.data(), std::ssize(each.values));
  }
  for (const Tensor* tensor : load_order_) matrices_[tensor]->sample(*tensor, threads);
  for (const auto& [input, factors] : factors_) {
    for (size_t i = 0; i < factors.size(); ++i) {
      for (size_t j = 0; j < i; ++j) factors[i]->share_input_with(*factors[j]);
    }
  }
  for (const Tensor* tensor : load_order_) matrices_[tensor]->upload(*tensor, device, threads);
}

}  // namespace tileq::cuda
