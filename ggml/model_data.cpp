#include "ggml/model_data.h"

namespace tileq {

void ModelData::add(Tensor tensor) {
  if (tensor.name.empty()) fail("a tensor has an empty name");
  check_shape(tensor);
  if (!index_.emplace(tensor.name, tensors_.size()).second) {
    fail("tensor ", tensor.name, " occurs twice");
  }
  tensors_.push_back(std::move(tensor));
}

const Tensor* ModelData::find(const std::string& name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? nullptr : &tensors_[found->second];
}

const Tensor& ModelData::tensor(const std::string& name) const {
  const Tensor* found = find(name);
  if (found == nullptr) fail("the model has no tensor ", name);
  return *found;
}

int64_t ModelData::weights() const {
  int64_t total = 0;
  for (const Tensor& each : tensors_) total += each.weights();
  return total;
}

int64_t ModelData::bytes() const {
  int64_t total = 0;
  for (const Tensor& each : tensors_) total += each.bytes();
  return total;
}

}  // namespace tileq
