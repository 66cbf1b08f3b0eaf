#include "quants/search/kernels.h"

#include <cmath>

#include "base/simd/scalar.h"
#include "quants/search/vector_kernels.h"

namespace tileq::search {

Rounding::Rounding(const Coding& coding)
    : evenly_spaced(coding.table.empty()),
      lowest(static_cast<float>(coding.level(coding.first_encoded_code))),
      highest(static_cast<float>(coding.level(coding.last_code()))) {
  int code = coding.first_encoded_code;
  for (int cell = 0; cell < kCells; ++cell) {
    const int doubled_value = cell - kCells / 2;
    while (code < coding.last_code() &&
           doubled_value >= coding.level(code) + coding.level(code + 1)) {
      ++code;
    }
    codes[cell] = static_cast<uint8_t>(code);
    levels[cell] = static_cast<int8_t>(coding.level(code));
  }
}

Kernels kernels_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa >= Isa::kAvx512) return kAvx512Kernels;
  if (isa >= Isa::kAvx2) return kAvx2Kernels;
#endif
  return kVectorKernels<simd::Scalar>;
}

}  // namespace tileq::search
