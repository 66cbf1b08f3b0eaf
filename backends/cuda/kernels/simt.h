// The one layer between kernels and what runs them. Kernels are compiled twice, by nvcc and for the
// emulator, into different namespaces. Each side supplies what follows. A lane is 4g + t.
//
//   thread_index, block_threads, block_x, block_y, block_z, shared_memory
//   load<T>, store        Aligned to the size of T. Kernels dereference no pointer themselves.
//   prefetch              Into the second-level cache.
//   copy_async            16 bytes into shared memory, seen by the same thread after commit_copies
//                         and a wait_copies<N> that leaves at most N later groups pending.
//   sync_block            A barrier for the whole block.
//   await_earlier_launch  Until every thread has called it, a kernel may overlap the one before it.
//                         A thread may then only read weights.
//   count_up              Adds 1 to an int, atomically.
//   sync_warp, shuffle_xor, ballot                         For a whole warp, like the next five.
//   is_last_to_arrive     Of `count` warps of any blocks. That one sees all that the others wrote
//                         before, and the counter is zero again.
//   arrivals              How many have come so far.
//   uniform               Tells the compiler that all lanes agree, which frees registers.
//   load_matrices         Lane 8j + i names row i of matrix j. Word j gets bytes 4t to 4t + 3 of
//                         row g or, transposed, half g of rows 2t and 2t + 1.
//   mma_*                 Sums for rows g, g, g + 8, g + 8 and columns 2t, 2t + 1, 2t, 2t + 1. Word
//                         r of A is word t + 4 (r / 2) of row g + 8 (r % 2), and of B word t + 4r
//                         of column g.
//   permute               Nibble i of the selector picks byte i from the eight of a and b.
//   dot4                  Of signed bytes.
//   pack_halves, half_to_float, add_halves, fma_halves     On two fp16 in a word.
//   reciprocal, power_of_two, sin_cos_pi                   Within a few units in the last place.
//   count_bits, as_float, as_bits, kernel_of
#pragma once

#ifdef __CUDACC__
#include "backends/cuda/hardware/primitives.h"
#else
#include "backends/cuda/emulator/primitives.h"
#endif

namespace tileq::cuda::TILEQ_TARGET {

// A mask tells the compiler that it is not negative, which simplifies all arithmetic on it.
TILEQ_DEVICE int lane_index() { return thread_index() & (kWarpLanes - 1); }
TILEQ_DEVICE int warp_index() { return thread_index() / kWarpLanes; }
TILEQ_DEVICE int block_warps() { return block_threads() / kWarpLanes; }
// g and t.
TILEQ_DEVICE int lane_row() { return lane_index() / 4; }
TILEQ_DEVICE int lane_column() { return lane_index() % 4; }

// Over each aligned set of `lanes` lanes. All of them get the same bits.
TILEQ_DEVICE float sum_of_lanes(float value, int lanes) {
  TILEQ_UNROLLED
  for (int mask = 1; mask < lanes; mask *= 2) value += as_float(shuffle_xor(as_bits(value), mask));
  return value;
}

TILEQ_DEVICE float max_of_lanes(float value, int lanes) {
  TILEQ_UNROLLED
  for (int mask = 1; mask < lanes; mask *= 2) {
    value = fmaxf(value, as_float(shuffle_xor(as_bits(value), mask)));
  }
  return value;
}

// For a whole block, through a float of shared memory for each warp.
TILEQ_DEVICE float sum_of_block(float value, uint8_t* sums) {
  value = sum_of_lanes(value, kWarpLanes);
  if (lane_index() == 0) store(sums + 4 * warp_index(), value);
  sync_block();
  float total = 0;
  TILEQ_UNROLLED_BY_FOUR
  for (int warp = 0; warp < block_warps(); ++warp) total += load<float>(sums + 4 * warp);
  return total;
}

}  // namespace tileq::cuda::TILEQ_TARGET
