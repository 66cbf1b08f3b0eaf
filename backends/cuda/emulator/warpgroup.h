// kernels/warpgroup.h on the emulator.
#pragma once

#include "backends/cuda/emulator/primitives.h"

namespace tileq::cuda::emulator {

uint32_t shared_address(const void* at);

void init_barrier(void* barrier, int count);
void fence_for_async(int line = __builtin_LINE());
void arrive(void* barrier, int line = __builtin_LINE());
void arrive_expecting(void* barrier, int bytes, int line = __builtin_LINE());
void wait_for_phase(void* barrier, int parity, bool gives_up, int line = __builtin_LINE());
void copy_bulk(void* to, const void* from, int bytes, void* barrier);

template <int kRegisters>
void give_up_registers() {}
template <int kRegisters>
void take_registers() {}

void fence_registers(const Words<4>* operands, int count, int line);
template <int kCount>
void fence_products(Words<4> (&operands)[kCount], int line = __builtin_LINE()) {
  fence_registers(operands, kCount, line);
}

void wgmma(const Words<4>& a, uint64_t b, uint32_t (&sums)[32], bool adds,
           int line = __builtin_LINE());
void wgmma(const Words<4>& a, uint64_t b, float (&sums)[32], bool adds,
           int line = __builtin_LINE());
void commit_products(int line = __builtin_LINE());

void wait_for_products_but(int pending, int line);
template <int kPending, class Sum>
void wait_products(Sum (&/*sums*/)[32], int line = __builtin_LINE()) {
  wait_for_products_but(kPending, line);
}

}  // namespace tileq::cuda::emulator
