// kernels/simt.h on a GPU. No file outside this folder holds PTX.
#pragma once

#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

#include "backends/cuda/kernel_table.h"
#include "backends/cuda/kernels/words.h"

#define TILEQ_TARGET hardware
#define TILEQ_DEVICE __device__ __forceinline__
#define TILEQ_APART static __device__ __noinline__
#define TILEQ_INLINED __attribute__((always_inline))  // For a long lambda.
#define TILEQ_UNROLLED_BY_FOUR _Pragma("unroll 4")
#define TILEQ_UNROLLED _Pragma("unroll")
#define TILEQ_ROLLED _Pragma("unroll 1")

namespace tileq::cuda::hardware {

TILEQ_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TILEQ_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
TILEQ_DEVICE int block_x() { return static_cast<int>(blockIdx.x); }
TILEQ_DEVICE int block_y() { return static_cast<int>(blockIdx.y); }
TILEQ_DEVICE int block_z() { return static_cast<int>(blockIdx.z); }

TILEQ_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return bytes;
}

TILEQ_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
TILEQ_DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
TILEQ_DEVICE void store(void* to, T value) {
  *static_cast<T*>(to) = value;
}

TILEQ_DEVICE void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

TILEQ_DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

TILEQ_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
TILEQ_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

TILEQ_DEVICE void sync_block() { __syncthreads(); }
TILEQ_DEVICE void sync_warp() { __syncwarp(); }

TILEQ_DEVICE void await_earlier_launch() {
#if __CUDA_ARCH__ >= 900
  // In this order, at most two launches are ever under way.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TILEQ_DEVICE void count_up(void* counter) { atomicAdd(static_cast<int*>(counter), 1); }

TILEQ_DEVICE int arrivals(const int32_t* counter) {
  return __shfl_sync(~0U, *static_cast<const volatile int32_t*>(counter), 0);
}

TILEQ_DEVICE bool is_last_to_arrive(int32_t* counter, int count) {
  __threadfence();
  __syncwarp();
  unsigned earlier = 0;
  if (threadIdx.x % kWarpLanes == 0) {
    earlier = atomicInc(reinterpret_cast<unsigned*>(counter), count - 1);
    __threadfence();
  }
  __syncwarp();
  return __shfl_sync(~0U, earlier, 0) == static_cast<unsigned>(count - 1);
}

TILEQ_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}
TILEQ_DEVICE int uniform(int value) { return __shfl_sync(~0U, value, 0); }
TILEQ_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

TILEQ_DEVICE Words<4> load_matrices(const void* row) {
  Words<4> out;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out.at[0]), "=r"(out.at[1]), "=r"(out.at[2]), "=r"(out.at[3])
               : "r"(shared_address(row))
               : "memory");
  return out;
}

TILEQ_DEVICE Words<4> load_matrices_transposed(const void* row) {
  Words<4> out;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out.at[0]), "=r"(out.at[1]), "=r"(out.at[2]), "=r"(out.at[3])
               : "r"(shared_address(row))
               : "memory");
  return out;
}

// These are volatile so that they are never moved into a branch that only some lanes take.
TILEQ_DEVICE void mma_int8_k16(Words<2> a, uint32_t b, uint32_t (&sums)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(b));
}

TILEQ_DEVICE void mma_int8_k32(Words<4> a, Words<2> b, uint32_t (&sums)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]));
}

TILEQ_DEVICE void mma_halves(Words<4> a, Words<2> b, float (&sums)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]));
}

// Not __byte_perm, which spends an instruction on masking the selector.
TILEQ_DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(selector));
  return out;
}

TILEQ_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
}

TILEQ_DEVICE uint32_t pack_halves(float low, float high) {
  uint32_t out;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}

// Of the low half.
TILEQ_DEVICE float half_to_float(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

TILEQ_DEVICE uint32_t add_halves(uint32_t a, uint32_t b) {
  uint32_t out;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

TILEQ_DEVICE uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t out;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  return out;
}

TILEQ_DEVICE float reciprocal(float value) {
  float out;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(value));
  return out;
}

TILEQ_DEVICE float power_of_two(float value) {
  float out;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(value));
  return out;
}

TILEQ_DEVICE void sin_cos_pi(float value, float& sine, float& cosine) {
  sincospif(value, &sine, &cosine);
}

TILEQ_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
TILEQ_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
TILEQ_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }

template <class Code>
__global__ void __launch_bounds__(Code::kThreads, Code::kBlocks)
    enter(const __grid_constant__ typename Code::Arguments arguments) {
  if constexpr (!kAwaitsByItself<Code>) await_earlier_launch();
  Code::run(arguments);
}

// Code has kName, the kThreads of its largest block, how many kBlocks of those should fit a
// multiprocessor, and run(Arguments).
template <class Code>
Kernel<typename Code::Arguments> kernel_of() {
  return {{Code::kName, reinterpret_cast<const void*>(&enter<Code>), Code::kThreads}};
}

}  // namespace tileq::cuda::hardware
