// The table of kernels for a SIMD wrapper. Included inside its target region.
#pragma once

#include "backends/cpu/kernels/bit_mover.h"
#include "backends/cpu/kernels/ceilings.h"
#include "backends/cpu/kernels/layouts.h"
#include "backends/cpu/kernels/packed_kernels.h"
#include "backends/cpu/kernels/quantize.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/tile_product.h"

namespace tileq::cpu {

// Those that have no dot product are T's, where two wrappers differ in nothing else.
template <class S, class T = S>
inline constexpr Kernels kInt8Kernels = {
    .floats = {},
    .traits = {.is_vector = true, .split_sums = S::kSplitSums, .signed_dots = S::kSignedDots},
    .choose_scales = choose_scales<T>,
    .quantize = quantize<S>,
    .unpackers = find_unpackers<S, T>,
    .multiply_tile = multiply_tile<S>,
    .move_bits = BitMover<T>::pack,
    .packed = Packed<S, S::kDotsPairs>::kKernels,
    .exact_packed = Packed<T, false>::kKernels,
    .spin_multipliers = spin_multipliers<S>,
    .spin_floats = spin_floats<T>,
    .read_memory = read_memory<T>};

template <class S>
inline constexpr Kernels kVectorKernels = with_floats(kInt8Kernels<S>, Rows<S>::kKernels);

}  // namespace tileq::cpu
