// What sm_90 adds to simt.h. A warpgroup is four warps, from a multiple of four.
//
//   init_barrier      An mbarrier: 8 bytes of shared memory. A phase of it ends when so many have
//                     arrived, and all the bytes that they expect have landed.
//   arrive, arrive_expecting
//   wait_for_phase    For a warp: until the phase of that parity has ended. The one before the
//                     first counts as odd. If it may give up, a long wait ends the warp.
//   copy_bulk         Whole 16 bytes into shared memory. They count towards a barrier.
//   fence_for_async   Lets bulk copies and wgmma see what the thread has written there.
//   give_up_registers, take_registers      For a warpgroup, like all that follows.
//   fence_products    Comes between writing an operand's registers and the wgmma that reads them.
//   wgmma             64 rows by 64 tokens by 32 bytes, of int8 or fp16 as the sums are. Each warp
//                     has 16 rows of A as for mma, and sums 4j to 4j + 3 for tokens 8j to 8j + 7.
//                     Neither may be touched, nor B changed, until commit_products and a
//                     wait_products<N> that leaves at most N later groups pending.
#pragma once

#include "backends/cuda/kernels/simt.h"

#ifdef __CUDACC__
#include "backends/cuda/hardware/warpgroup.h"
#else
#include "backends/cuda/emulator/warpgroup.h"
#endif

namespace tileq::cuda::TILEQ_TARGET {

// Of B, in rows as SwizzledRecords has them. The address is that of the first token's 32 bytes
// before any shuffling. Its fields count 16 bytes.
TILEQ_DEVICE uint64_t descriptor_of(uint32_t address) {
  constexpr uint64_t kUnusedStride = uint64_t{1} << 16;
  constexpr uint64_t kBetweenEights = uint64_t{8 * SwizzledRecords::kRowBytes / 16} << 32;
  constexpr uint64_t kSwizzleOf128 = uint64_t{1} << 62;
  return (address >> 4 & 0x3FFF) | kUnusedStride | kBetweenEights | kSwizzleOf128;
}

}  // namespace tileq::cuda::TILEQ_TARGET
