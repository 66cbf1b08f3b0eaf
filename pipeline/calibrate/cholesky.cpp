#include "pipeline/calibrate/cholesky.h"

#include <algorithm>

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Cholesky>

#include "base/cancel.h"

namespace tileq {

// A panel at a time, since one call of Eigen's LLT on a wide matrix could not be cancelled for a
// minute. The panels' width decides the rounding, and so the bytes of a calibrated file.
bool cholesky(float* matrix, int64_t size) {
  using Eigen::Lower;
  Eigen::Map<Eigen::MatrixXf> columns(matrix, size, size);
  const int64_t panel = std::clamp<int64_t>(size / 128 * 16, 8, 128);
  for (int64_t first = 0; first < size; first += panel) {
    check_cancelled();
    const int64_t width = std::min(panel, size - first);
    const int64_t rest = size - first - width;
    auto corner = columns.block(first, first, width, width);
    if (Eigen::internal::llt_inplace<float, Lower>::unblocked(corner) >= 0) return false;
    if (rest == 0) break;
    auto below = columns.block(first + width, first, rest, width);
    corner.transpose().triangularView<Eigen::Upper>().solveInPlace<Eigen::OnTheRight>(below);
    columns.bottomRightCorner(rest, rest).selfadjointView<Lower>().rankUpdate(below, -1);
  }
  return true;
}

}  // namespace tileq
