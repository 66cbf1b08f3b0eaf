#include "backends/cuda/kernels/layouts.h"
#include "backends/cuda/kernels/tile_kernel.h"

namespace tileq::cuda::TILEQ_TARGET {
namespace {

template <int kTokens>
struct Family {
  template <class L>
  using Code = TileKernel<DirectProduct<L>, kTokens>;
  static constexpr bool serves(const Layout& layout) {
    return kTokens == kFewTokens ? layout.has_narrow_direct_kernel()
                                 : layout.has_wide_direct_kernel();
  }
};

}  // namespace

Kernel<MatmulArguments> direct_kernel(const Layout& layout, bool few) {
  return few ? find_kernel<Family<kFewTokens>, MatmulArguments>(layout)
             : find_kernel<Family<most_tokens(Method::kDirect)>, MatmulArguments>(layout);
}

}  // namespace tileq::cuda::TILEQ_TARGET
