#include "pipeline/calibrate/cholesky.h"

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Cholesky>

namespace tileq {

bool cholesky(float* matrix, int64_t size) {
  Eigen::Map<Eigen::MatrixXf> columns(matrix, size, size);
  return Eigen::LLT<Eigen::Ref<Eigen::MatrixXf>>(columns).info() == Eigen::Success;
}

}  // namespace tileq
