// kernels/simt.h on the emulator. They act for the thread whose fiber is running.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "backends/cuda/kernel_table.h"
#include "backends/cuda/kernels/words.h"

#define TILEQ_TARGET emulator
#define TILEQ_DEVICE inline
#define TILEQ_APART inline
#define TILEQ_INLINED
#define TILEQ_UNROLLED_BY_FOUR
#define TILEQ_UNROLLED
#define TILEQ_ROLLED

namespace tileq::cuda::emulator {

int thread_index();
int block_threads();
int block_x();
int block_y();
int block_z();
uint8_t* shared_memory();

// Refuses bytes that are misaligned, or not within shared memory or one allocation.
void check_read(const void* at, size_t bytes);
void check_write(const void* at, size_t bytes);

template <class T>
T load(const void* from) {
  check_read(from, sizeof(T));
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store(void* to, T value) {
  check_write(to, sizeof(T));
  std::memcpy(to, &value, sizeof(T));
}

inline void prefetch(const void* from) { check_read(from, 1); }

void await_earlier_launch();
inline void count_up(void* counter) { store(counter, load<int>(counter) + 1); }

void copy_async(void* to, const void* from);
void commit_copies();
void wait_for_all_but(int pending);
template <int kPending>
void wait_copies() {
  wait_for_all_but(kPending);
}

// Threads that meet must come from the same line.
void sync_block(int line = __builtin_LINE());
void sync_warp(int line = __builtin_LINE());
bool is_last_to_arrive(int32_t* counter, int count, int line = __builtin_LINE());
inline int arrivals(const int32_t* counter) { return load<int32_t>(counter); }
uint32_t shuffle_xor(uint32_t value, int mask, int line = __builtin_LINE());
int uniform(int value, int line = __builtin_LINE());
uint32_t ballot(bool vote, int line = __builtin_LINE());
Words<4> load_matrices(const void* row, int line = __builtin_LINE());
Words<4> load_matrices_transposed(const void* row, int line = __builtin_LINE());
void mma_int8_k16(Words<2> a, uint32_t b, uint32_t (&sums)[4], int line = __builtin_LINE());
void mma_int8_k32(Words<4> a, Words<2> b, uint32_t (&sums)[4], int line = __builtin_LINE());
void mma_halves(Words<4> a, Words<2> b, float (&sums)[4], int line = __builtin_LINE());

uint32_t permute(uint32_t a, uint32_t b, uint32_t selector);
int dot4(uint32_t a, uint32_t b, int sum);
uint32_t pack_halves(float low, float high);
float half_to_float(uint32_t bits);
uint32_t add_halves(uint32_t a, uint32_t b);
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c);
float reciprocal(float value);
float power_of_two(float value);
void sin_cos_pi(float value, float& sine, float& cosine);

inline int count_bits(uint32_t bits) { return std::popcount(bits); }
inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }

using Entry = void (*)(const void* arguments);

template <class Code>
Kernel<typename Code::Arguments> kernel_of() {
  const Entry entry = [](const void* arguments) {
    if constexpr (!kAwaitsByItself<Code>) await_earlier_launch();
    Code::run(*static_cast<const typename Code::Arguments*>(arguments));
  };
  return {{Code::kName, reinterpret_cast<const void*>(entry), Code::kThreads}};
}

}  // namespace tileq::cuda::emulator
