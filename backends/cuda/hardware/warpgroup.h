// kernels/warpgroup.h on a GPU. It needs compute_90a.
#pragma once

#include "backends/cuda/hardware/primitives.h"

namespace tileq::cuda::hardware {

TILEQ_DEVICE void init_barrier(void* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count)
               : "memory");
}

TILEQ_DEVICE void fence_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

TILEQ_DEVICE void arrive(void* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

TILEQ_DEVICE void arrive_expecting(void* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

TILEQ_DEVICE bool phase_has_ended(void* barrier, int parity) {
  uint32_t ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return ended != 0;
}

TILEQ_DEVICE void wait_for_phase(void* barrier, int parity, bool gives_up) {
  constexpr uint32_t kMostClocks = 1 << 27;  // About 70 ms.
  if (!phase_has_ended(barrier, parity)) {
    const auto start = static_cast<uint32_t>(clock());
    while (!phase_has_ended(barrier, parity)) {
      if (gives_up && static_cast<uint32_t>(clock()) - start > kMostClocks) asm volatile("exit;");
    }
  }
  __syncwarp();
}

TILEQ_DEVICE void copy_bulk(void* to, const void* from, int bytes, void* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

template <int kRegisters>
TILEQ_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TILEQ_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The compiler moves no use of the register across this.
TILEQ_DEVICE void pin(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }
TILEQ_DEVICE void pin(float& word) { asm volatile("" : "+f"(word)::"memory"); }

template <int kCount>
TILEQ_DEVICE void fence_products(Words<4> (&operands)[kCount]) {
  TILEQ_UNROLLED
  for (int i = 0; i < 4 * kCount; ++i) pin(operands[i / 4].at[i % 4]);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

TILEQ_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending, class Sum>
TILEQ_DEVICE void wait_products(Sum (&sums)[32]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  TILEQ_UNROLLED
  for (Sum& sum : sums) pin(sum);
}

// The two instructions differ only in their types.
#define TILEQ_EIGHT_SUMS(kind, i)                                               \
  kind(sums[i]), kind(sums[(i) + 1]), kind(sums[(i) + 2]), kind(sums[(i) + 3]), \
      kind(sums[(i) + 4]), kind(sums[(i) + 5]), kind(sums[(i) + 6]), kind(sums[(i) + 7])
#define TILEQ_WGMMA(shape, kind, ending)                                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned." shape        \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "     \
               "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "      \
               "{%32, %33, %34, %35}, %36, p" ending "; }"                                         \
               : TILEQ_EIGHT_SUMS(kind, 0), TILEQ_EIGHT_SUMS(kind, 8), TILEQ_EIGHT_SUMS(kind, 16), \
                 TILEQ_EIGHT_SUMS(kind, 24)                                                        \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b),                   \
                 "r"(adds ? 1 : 0))

TILEQ_DEVICE void wgmma(const Words<4>& a, uint64_t b, uint32_t (&sums)[32], bool adds) {
  TILEQ_WGMMA("m64n64k32.s32.s8.s8", "+r", "");
}

// Neither operand is negated, and B is not transposed.
TILEQ_DEVICE void wgmma(const Words<4>& a, uint64_t b, float (&sums)[32], bool adds) {
  TILEQ_WGMMA("m64n64k16.f32.f16.f16", "+f", ", 1, 1, 0");
}

#undef TILEQ_WGMMA
#undef TILEQ_EIGHT_SUMS

}  // namespace tileq::cuda::hardware
