#include "backends/cuda/kernels/wgmma.h"
#include "backends/cuda/kernels/matmuls.h"

namespace tileq::cuda::TILEQ_TARGET {

Kernel<MatmulArguments> wgmma_kernel() { return kernel_of<WgmmaKernel>(); }

}  // namespace tileq::cuda::TILEQ_TARGET
