#pragma once

#include <random>

#include "models/random_model.h"
#include "pipeline/evaluate/chunks.h"
#include "tests/support.h"

namespace tileq::test {

inline Chunks random_text(int64_t chunks, uint32_t seed, int64_t context = 64) {
  std::mt19937 engine(seed);
  Chunks text{context, std::vector<int32_t>(chunks * context)};
  for (int32_t& token : text.tokens) token = static_cast<int32_t>(engine() % 40);
  return text;
}

// Each token uses three experts, so the order of their sum matters.
inline ModelData deep_mixture(int64_t layers = 4) {
  return random_model({.architecture = &architecture_named("qwen3moe"),
                       .context = 512,
                       .width = 64,
                       .layers = layers,
                       .feed_forward = 96,
                       .heads = 2,
                       .kv_heads = 1,
                       .head_size = 32,
                       .experts = 5,
                       .experts_used = 3},
                      300);
}

// With `edit` applied to each weight of one tensor.
inline ModelData edited(const ModelData& source, const std::string& name,
                        const std::function<void(int64_t row, int64_t column, float&)>& edit) {
  ModelData model;
  model.metadata = source.metadata;
  for (const Tensor& tensor : source.tensors()) {
    if (tensor.name != name) {
      model.add(tensor);
      continue;
    }
    std::vector<float> weights = tensor.decode(0, tensor.rows());
    for (int64_t i = 0; i < std::ssize(weights); ++i)
      edit(i / tensor.columns(), i % tensor.columns(), weights[i]);
    model.add(tensor_in_memory(name, tensor.shape, weights));
  }
  return model;
}

}  // namespace tileq::test
