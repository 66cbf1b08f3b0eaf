#include "backends/cuda/kernels/matmuls.h"
#include "backends/cuda/kernels/tile_kernel.h"

namespace tileq::cuda::TILEQ_TARGET {

Kernel<MatmulArguments> folded_kernel() {
  return kernel_of<TileKernel<FoldedProduct, most_tokens(Method::kFolded)>>();
}

}  // namespace tileq::cuda::TILEQ_TARGET
