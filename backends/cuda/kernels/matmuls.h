// Each family of matmul kernels has a source file of its own, so that they compile side by side.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

Kernel<GemvArguments> gemv_kernel();
Kernel<MatmulArguments> direct_kernel(const Layout& layout, bool few);
Kernel<MatmulArguments> folded_kernel();
Kernel<MatmulArguments> half_kernel(bool few);
Kernel<MatmulArguments> wgmma_kernel();

}  // namespace tileq::cuda::TILEQ_TARGET
