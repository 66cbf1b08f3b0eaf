// Operands for self-checks and measurements. They are the same every time.
#pragma once

#include <vector>

#include "ggml/tensor.h"

namespace tileq::cuda {

std::vector<float> noise(int64_t count, uint32_t seed);

// Only its first `distinct` rows differ, so that a large one is quickly made.
Tensor made_up_matrix(const Format& format, std::vector<int64_t> shape, int64_t distinct);

}  // namespace tileq::cuda
