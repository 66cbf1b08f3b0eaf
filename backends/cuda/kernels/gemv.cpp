#include "backends/cuda/kernels/gemv.h"
#include "backends/cuda/kernels/matmuls.h"

namespace tileq::cuda::TILEQ_TARGET {

Kernel<GemvArguments> gemv_kernel() { return kernel_of<Gemv>(); }

}  // namespace tileq::cuda::TILEQ_TARGET
