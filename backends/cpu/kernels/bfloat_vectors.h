// bf16 products in vectors. The float kernel does them, with a wrapper whose `fma` takes words.
#pragma once

#include "backends/cpu/kernels/bfloat_packing.h"
#include "backends/cpu/kernels/ceilings.h"
#include "backends/cpu/kernels/float_product.h"

namespace tileq::cpu {

template <class Dots>
void multiply_bfloat_vectors(const BfloatProduct& product) {
  multiply_floats<Dots, float>({.w = {product.tile.parts[0], kBlockRows},
                                .x = product.x->values.data(),
                                .x_stride = kFloatSpanStride,
                                .out = product.sums,
                                .out_stride = kBlockRows,
                                .tokens = product.tokens,
                                .width = kBlockRows,
                                .depth = int64_t{product.slices} * kSliceWords});
}

template <class Dots>
int64_t spin_bfloat_vectors(int64_t rounds) {
  return 2 * spin_floats<Dots>(rounds);
}

template <class S, class Dots>
inline constexpr BfloatKernels kBfloatVectorKernels =
    BfloatPacking<S>::with(multiply_bfloat_vectors<Dots>, spin_bfloat_vectors<Dots>);

}  // namespace tileq::cpu
