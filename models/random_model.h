// Models of seeded noise, for measuring speed. No weight exists until it is read.
#pragma once

#include <cstdint>

#include "ggml/model_data.h"
#include "models/architecture.h"
#include "models/random_weights.h"

namespace tileq {

// Of any architecture, with the tensors that its graph needs, an output matrix, and a vocabulary of
// bytes and fillers that other engines accept too.
ModelData random_model(const Hyperparameters& shape, int64_t vocabulary);

// These two are defined with their architectures.
// Four layers of Llama 3.1 8B, with 32,000 tokens.
ModelData standard_speed_model();
// Two of Qwen3-30B-A3B, with as many.
ModelData expert_speed_model();

}  // namespace tileq
