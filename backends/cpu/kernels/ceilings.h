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
      asm volatile(""
                   : "+" TILEQ_VECTOR_REGISTER(bytes));  // Every product looks new to the compiler.
      sum = S::dot_step(sum, bytes, bytes);
    }
  }
  TILEQ_UNROLL
  for (const auto& sum : sums) asm volatile("" : : TILEQ_VECTOR_REGISTER(sum));
  return rounds * kChains * S::kLanes * kStepWeights;
}

template <class S>
int64_t spin_floats(int64_t rounds) {
  constexpr int kChains = 12;
  typename S::Floats sums[kChains] = {};
  typename S::Floats factor{};
  for (int64_t round = 0; round < rounds; ++round) {
    TILEQ_UNROLL
    for (auto& sum : sums) {
      asm volatile("" : "+" TILEQ_VECTOR_REGISTER(factor));
      sum = S::fma(factor, factor, sum);
    }
  }
  TILEQ_UNROLL
  for (const auto& sum : sums) asm volatile("" : : TILEQ_VECTOR_REGISTER(sum));
  return rounds * kChains * S::kLanes;
}

// In as many streams as the kernels read.
template <class S>
void read_memory(const uint8_t* bytes, int64_t count) {
  constexpr int64_t kDistance = 2048;
  const int64_t stride = count / kBlockRowPanels;
  Lookahead lookahead{bytes + kDistance, nullptr, stride};
  for (int64_t line = 0; line < stride; line += 64) {
    lookahead.fetch_line();
    TILEQ_UNROLL
    for (int s = 0; s < kBlockRowPanels; ++s) {
      for (size_t i = 0; i < 64; i += sizeof(typename S::Ints)) {
        asm volatile("" : : TILEQ_VECTOR_REGISTER(S::load_ints(bytes + s * stride + line + i)));
      }
    }
  }
}

}  // namespace tileq::cpu
