#pragma once

#include <cstdint>

namespace tileq {

// Turns the upper triangle of A, stored row by row, into the R of A = R' R, on one thread. False if
// A is not positive definite.
bool cholesky(float* matrix, int64_t size);

}  // namespace tileq
