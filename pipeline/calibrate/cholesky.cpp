#include "pipeline/calibrate/cholesky.h"

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Cholesky>

namespace tileq {

bool cholesky(float* matrix, int64_t size) {
  // Eigen cuts its sums by the CPU's caches, which would make the bits differ between CPUs.
  [[maybe_unused]] static const bool is_fixed =
      (Eigen::setCpuCacheSizes(32 << 10, 512 << 10, 4 << 20), true);
  Eigen::Map<Eigen::MatrixXf> columns(matrix, size, size);
  return Eigen::LLT<Eigen::Ref<Eigen::MatrixXf>>(columns).info() == Eigen::Success;
}

}  // namespace tileq
