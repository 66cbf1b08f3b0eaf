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

// A tensor of noise in a format, at far less than the cost of encoding it all. Only its first rows,
// about half a million weights, are encoded. Each span of a later row is that span of one of them.
Tensor encoded_by_sampling(const Tensor& noise, const Format& format, int threads);

}  // namespace tileq
