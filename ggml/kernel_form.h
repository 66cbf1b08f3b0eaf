// Kernels take a matrix whose groups are whole slices, in the order of its input. An imported one
// may have its columns sorted by group, or groups of any size. A gather of the activations mends
// both. An interleaved one is turned into plain rows.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ggml/tensor.h"

namespace tileq {

struct KernelForm {
  // For each stored column, the one of the input that it multiplies, or -1 for padding. Empty if
  // the input serves as it is. A stack with a column order for each matrix has these for each.
  std::vector<int32_t> sources;
  // What stands in for the matrix, if it cannot serve as it is. Its weights are the same.
  std::optional<Tensor> matrix;
};

// Refuses a stack, and a foreign format.
void check_matrix(const Tensor& tensor);

KernelForm kernel_form(const Tensor& matrix);

inline void gather_row(std::span<const int32_t> sources, const float* x, float* out) {
  for (size_t j = 0; j < sources.size(); ++j) out[j] = sources[j] < 0 ? 0 : x[sources[j]];
}

}  // namespace tileq
