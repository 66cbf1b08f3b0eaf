#include "backends/cpu/kernels/kernels.h"

#include "base/simd/isa_table.h"

namespace tileq::cpu {

const Kernels& kernels_for(Isa isa) {
  return dispatch(isa, []<Isa kIsa>() {
    return +[]() -> const Kernels& {
      static const Kernels kKernels = kernels_of<kIsa>();
      return kKernels;
    };
  })();
}

}  // namespace tileq::cpu
