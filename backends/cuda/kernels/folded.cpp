#include "backends/cuda/kernels/layouts.h"
#include "backends/cuda/kernels/tile_kernel.h"

namespace tileq::cuda::TILEQ_TARGET {
namespace {

struct Family {
  template <class L>
  using Code = TileKernel<FoldedProduct<L>, most_tokens(Method::kFolded)>;
  static constexpr bool serves(const Layout& layout) { return layout.folds; }
};

}  // namespace

Kernel<MatmulArguments> folded_kernel(const Layout& layout) {
  return find_kernel<Family, MatmulArguments>(layout);
}

}  // namespace tileq::cuda::TILEQ_TARGET
