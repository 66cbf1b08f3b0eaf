#include "backends/cuda/kernels/matmuls.h"
#include "backends/cuda/kernels/tile_kernel.h"

namespace tileq::cuda::TILEQ_TARGET {

Kernel<MatmulArguments> direct_kernel(const Layout& layout, bool few) {
  constexpr int kMany = most_tokens(Method::kDirect);
  if (layout.slice_groups() > 1) return kernel_of<TileKernel<DirectProduct<2, false>, kMany>>();
  if (layout.has_minimums) {
    return few ? kernel_of<TileKernel<DirectProduct<1, true>, kFewTokens>>()
               : kernel_of<TileKernel<DirectProduct<1, true>, kMany>>();
  }
  return few ? kernel_of<TileKernel<DirectProduct<1, false>, kFewTokens>>()
             : kernel_of<TileKernel<DirectProduct<1, false>, kMany>>();
}

}  // namespace tileq::cuda::TILEQ_TARGET
