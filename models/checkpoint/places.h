// Where a checkpoint's tensors go in a GGUF file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "models/architecture.h"

namespace tileq {

struct Place {
  static constexpr int64_t kBeforeLayers = -1;
  static constexpr int64_t kAfterLayers = INT64_MAX;

  int64_t layer;
  Module module;
  int64_t order = 0;  // Among the GGUF names of its layer.
  bool is_bias = false;
  int32_t expert = -1;  // Its place in the stack of that name, if it is an expert's.
  Layer settings{};     // Of its layer, if it has one.

  // In the order of the file.
  bool operator<(const Place& other) const;
  std::string name() const;
  Tensor reshaped(const Tensor& tensor) const;
};

// The number of the layer that a checkpoint's tensor is in, or a negative one.
int64_t layer_of(const TensorNames& names, std::string_view tensor);

// Those of the model that some keys describe.
class Places {
 public:
  explicit Places(const Metadata& keys);

  // None for a tensor that the model does not have.
  std::vector<Place> of(std::string_view name) const;
  bool ignores(std::string_view name) const;
  bool is_in_a_layer(std::string_view name) const;
  // The GGUF name of every weight and bias that it may have, in the order of the file.
  std::vector<std::string> all_names() const;

 private:
  // One for each module of that layer, or for each before or after the layers.
  std::vector<Place> in_layer(int64_t layer) const;

  Hyperparameters shape_;
  TensorNames names_;
  std::vector<Layer> layers_;  // The prediction layers too.
};

}  // namespace tileq
