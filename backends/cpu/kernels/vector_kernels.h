// The table of kernels for a SIMD wrapper. Included inside its target region.
#pragma once

#include "backends/cpu/kernels/ceilings.h"
#include "backends/cpu/kernels/layouts.h"
#include "backends/cpu/kernels/quantize.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/tile_product.h"

namespace tileq::cpu {

// F is the wrapper for floats, where two instruction sets have the same.
template <class S, class F = S>
inline constexpr Kernels kVectorKernels = {Rows<F>::kKernels,   choose_scales<S>, quantize<S>,
                                           find_unpackers<S>,   kDirectTokens<S>, multiply_tile<S>,
                                           spin_multipliers<S>, read_memory<F>};

}  // namespace tileq::cpu
