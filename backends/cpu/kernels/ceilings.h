// Loops that do nothing but multiply, or read, to measure what the machine allows.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
int64_t spin_multipliers(int64_t rounds) {
  constexpr int kChains = 12;
  typename S::Ints sums[kChains] = {};
  auto bytes = S::splat(0x01020304);
  for (int64_t round = 0; round < rounds; ++round) {
    TILEQ_UNROLL
    for (auto& sum : sums) {
      asm volatile("" : "+v"(bytes));  // Every product looks new to the compiler.
      sum = S::dot_step(sum, bytes, bytes);
    }
  }
  TILEQ_UNROLL
  for (const auto& sum : sums) asm volatile("" : : "v"(sum));
  return rounds * kChains * S::kLanes * kStepWeights;
}

template <class S>
void read_memory(const uint8_t* bytes, int64_t count) {
  for (int64_t i = 0; i < count; i += sizeof(typename S::Ints)) {
    if (i % 64 == 0) __builtin_prefetch(bytes + i + kPrefetchBytes);
    asm volatile("" : : "v"(S::load_ints(bytes + i)));
  }
}

}  // namespace tileq::cpu
