#pragma once

#include "ggml/model_data.h"

namespace tileq {

// Tells whether earlier work was done on the same model. Each tensor is read at most once.
class ModelHashes {
 public:
  // The model must outlive it.
  ModelHashes(const ModelData& model, int threads)
      : model_(model), threads_(threads), tensors_(model.tensors().size()) {}

  // Of its name, type, shape and bytes.
  uint64_t tensor(size_t index);
  // Of all that decides what the model computes.
  uint64_t whole();

 private:
  const ModelData& model_;
  int threads_;
  std::vector<uint64_t> tensors_;  // Zero until needed.
};

// As 16 digits.
std::string hash_text(uint64_t hash);

}  // namespace tileq
