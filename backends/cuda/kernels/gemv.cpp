#include "backends/cuda/kernels/gemv.h"
#include "backends/cuda/kernels/layouts.h"

namespace tileq::cuda::TILEQ_TARGET {
namespace {

struct Family {
  template <class L>
  using Code = Gemv<L>;
  static constexpr bool serves(const Layout& layout) { return layout.is_coded(); }
};

}  // namespace

Kernel<MatmulArguments> gemv_kernel(const Layout& layout) {
  return find_own_kernel<Family, MatmulArguments>(layout);
}

}  // namespace tileq::cuda::TILEQ_TARGET
