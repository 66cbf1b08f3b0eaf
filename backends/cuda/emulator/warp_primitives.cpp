// The primitives that a warp executes together, from the PTX manual's definitions. They share no
// index arithmetic with the kernels.
#include "backends/cuda/emulator/machine.h"
#include "backends/cuda/emulator/primitives.h"
#include "base/error.h"
#include "base/half.h"

namespace tileq::cuda::emulator {
namespace {

template <bool kTransposed>
Words<4> load_four_matrices(const void* row, int line) {
  struct Operands {
    const void* row;
    Words<4> out;
  };
  Machine::running().check_shared(row, 16);
  return execute(Operands{row, {}}, line,
                 [](auto lane) {
                   for (int j = 0; j < 4; ++j) {
                     uint16_t matrix[8][8];
                     for (int i = 0; i < 8; ++i) std::memcpy(matrix[i], lane(8 * j + i).row, 16);
                     const auto element = [&](int r, int c) -> uint32_t {
                       return kTransposed ? matrix[c][r] : matrix[r][c];
                     };
                     for (int l = 0; l < kWarpLanes; ++l) {
                       lane(l).out.at[j] = element(l / 4, l % 4 * 2) | element(l / 4, l % 4 * 2 + 1)
                                                                           << 16;
                     }
                   }
                 })
      .out;
}

uint32_t dot(std::span<const int8_t> a, const int8_t* b) {
  int sum = 0;
  for (size_t k = 0; k < a.size(); ++k) sum += a[k] * b[k];
  return sum;
}

float dot(std::span<const float> a, const float* b) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t k = 0; k < a.size(); ++k) sum += a[k] * b[k];
  return sum;
}

void widen(uint32_t word, int8_t* out) { std::memcpy(out, &word, 4); }
void widen(uint32_t word, float* out) {
  out[0] = to_float(Half{static_cast<uint16_t>(word)});
  out[1] = to_float(Half{static_cast<uint16_t>(word >> 16)});
}

// Gathers A (16 x K) and B (K x 8, held by columns), and adds their product to the sums.
template <class Value, int kPerWord, int kWordsOfB, class Sum>
void mma(Words<2 * kWordsOfB> a, Words<kWordsOfB> b, Sum (&sums)[4], int line) {
  struct Operands {
    Words<2 * kWordsOfB> a;
    Words<kWordsOfB> b;
    Sum* sums;
  };
  if (Machine::running().options().faults.swapped_registers) std::swap(a.at[0], a.at[1]);
  execute(Operands{a, b, sums}, line, [](auto lane) {
    constexpr int kDepth = 4 * kPerWord * kWordsOfB;
    Value rows[16][kDepth];
    Value columns[8][kDepth];
    for (int l = 0; l < kWarpLanes; ++l) {
      const int group = l >> 2;
      const int place = l & 3;
      for (int r = 0; r < 2 * kWordsOfB; ++r) {
        widen(lane(l).a.at[r], &rows[group + 8 * (r & 1)][kPerWord * (place + 4 * (r >> 1))]);
      }
      for (int r = 0; r < kWordsOfB; ++r) {
        widen(lane(l).b.at[r], &columns[group][kPerWord * (place + 4 * r)]);
      }
    }
    for (int l = 0; l < kWarpLanes; ++l) {
      for (int r = 0; r < 4; ++r) {
        lane(l).sums[r] += dot(rows[(l >> 2) + 8 * (r >> 1)], columns[2 * (l & 3) + (r & 1)]);
      }
    }
  });
}

}  // namespace

void sync_warp(int line) {
  execute(0, line, [](auto /*lane*/) {});
}

bool is_last_to_arrive(int32_t* counter, int count, int line) {
  struct Operands {
    int32_t* counter;
    int count;
    bool is_last;
  };
  return execute(Operands{counter, count, false}, line,
                 [](auto lane) {
                   const auto earlier = load<int32_t>(lane(0).counter);
                   if (earlier < 0 || earlier >= lane(0).count)
                     fail("a counter did not start at 0");
                   store(lane(0).counter, (earlier + 1) % lane(0).count);
                   for (int l = 0; l < kWarpLanes; ++l)
                     lane(l).is_last = earlier + 1 == lane(0).count;
                 })
      .is_last;
}

uint32_t shuffle_xor(uint32_t value, int mask, int line) {
  struct Operands {
    uint32_t value;
    int mask;
    uint32_t out;
  };
  return execute(Operands{value, mask, 0}, line,
                 [](auto lane) {
                   for (int l = 0; l < kWarpLanes; ++l)
                     lane(l).out = lane((l ^ lane(l).mask) & 31).value;
                 })
      .out;
}

int uniform(int value, int line) {
  return execute(value, line, [](auto lane) {
    for (int l = 1; l < kWarpLanes; ++l) {
      if (lane(l) != lane(0)) fail("a value said to be uniform differs between lanes");
    }
  });
}

uint32_t ballot(bool vote, int line) {
  return execute(uint32_t{vote}, line, [](auto lane) {
    uint32_t votes = 0;
    for (int l = 0; l < kWarpLanes; ++l) votes |= lane(l) << l;
    for (int l = 0; l < kWarpLanes; ++l) lane(l) = votes;
  });
}

Words<4> load_matrices(const void* row, int line) { return load_four_matrices<false>(row, line); }

Words<4> load_matrices_transposed(const void* row, int line) {
  return load_four_matrices<true>(row, line);
}

void mma_int8_k16(Words<2> a, uint32_t b, uint32_t (&sums)[4], int line) {
  mma<int8_t, 4, 1>(a, {{b}}, sums, line);
}

void mma_int8_k32(Words<4> a, Words<2> b, uint32_t (&sums)[4], int line) {
  mma<int8_t, 4, 2>(a, b, sums, line);
}

void mma_halves(Words<4> a, Words<2> b, float (&sums)[4], int line) {
  mma<float, 2, 2>(a, b, sums, line);
}

}  // namespace tileq::cuda::emulator
