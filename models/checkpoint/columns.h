// Reorders a matrix's columns, whatever its format.
#pragma once

#include <cstdint>
#include <vector>

#include "ggml/tensor.h"

namespace tileq {

// The columns are cut into as many equal pieces as there are `sources`, a permutation, and piece p
// of the result is piece sources[p] of the matrix. No weight changes. The format stays, unless it
// is a GGUF type whose blocks the pieces would cut, which becomes F32.
Tensor with_column_pieces(const Tensor& matrix, const std::vector<int64_t>& sources);

}  // namespace tileq
