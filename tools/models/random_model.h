// Models of seeded noise, for measuring speed. No weight exists until it is read.
#pragma once

#include <cstdint>
#include <span>

#include "ggml/model_data.h"
#include "tools/models/architecture.h"

namespace tileq {

// The same for the same seed.
void fill_gaussian(std::span<float> values, uint32_t seed, float deviation = 1);

// F32, with each row seeded on its own.
Tensor gaussian_tensor(const std::string& name, int64_t columns, int64_t rows, uint32_t seed,
                       float deviation = 1);

// A llama, with a vocabulary of bytes and fillers that other engines accept too.
ModelData random_llama(const Hyperparameters& shape, int64_t vocabulary);

// Four layers of Llama 3.1 8B, with 32,000 tokens.
ModelData standard_speed_model();

}  // namespace tileq
