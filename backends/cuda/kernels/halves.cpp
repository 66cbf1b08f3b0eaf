#include "backends/cuda/kernels/matmuls.h"
#include "backends/cuda/kernels/tile_kernel.h"

namespace tileq::cuda::TILEQ_TARGET {

Kernel<MatmulArguments> half_kernel(bool few) {
  return few ? kernel_of<TileKernel<HalfProduct, kFewTokens>>()
             : kernel_of<TileKernel<HalfProduct, most_tokens(Method::kFloat)>>();
}

}  // namespace tileq::cuda::TILEQ_TARGET
