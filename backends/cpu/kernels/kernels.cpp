#include "backends/cpu/kernels/kernels.h"

#include "base/simd/isa_table.h"

namespace tileq::cpu {

Kernels kernels_for(Isa isa) {
  return dispatch(isa, []<Isa kIsa>() { return &kernels_of<kIsa>; })();
}

}  // namespace tileq::cpu
