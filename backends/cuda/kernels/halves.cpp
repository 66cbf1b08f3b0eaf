#include "backends/cuda/kernels/layouts.h"
#include "backends/cuda/kernels/tile_kernel.h"

namespace tileq::cuda::TILEQ_TARGET {
namespace {

template <int kTokens>
struct Family {
  template <class L>
  using Code = TileKernel<HalfProduct<L>, kTokens>;
  static constexpr bool serves(const Layout& /*layout*/) { return true; }
};

}  // namespace

Kernel<MatmulArguments> half_kernel(const Layout& layout, bool few) {
  return few ? find_kernel<Family<kFewTokens>, MatmulArguments>(layout)
             : find_kernel<Family<most_tokens(Method::kFloat)>, MatmulArguments>(layout);
}

}  // namespace tileq::cuda::TILEQ_TARGET
