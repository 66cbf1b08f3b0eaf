// Seeded noise.
#pragma once

#include <cstdint>
#include <span>

#include "ggml/tensor.h"

namespace tileq {

// The same for the same seed.
void fill_gaussian(std::span<float> values, uint32_t seed, float deviation = 1);

// F32, with each row seeded on its own.
Tensor gaussian_tensor(const std::string& name, int64_t columns, int64_t rows, uint32_t seed,
                       float deviation = 1);

}  // namespace tileq
