// The primitives that concern one thread.
#include <algorithm>
#include <numbers>

#include "backends/cuda/emulator/machine.h"
#include "backends/cuda/emulator/primitives.h"
#include "base/half.h"

namespace tileq::cuda::emulator {
namespace {

constexpr size_t kCopyBytes = 16;

// The exact value is a double. Rounding that to odd on its way through a float keeps the second
// rounding from seeing a false tie.
uint32_t fma_half(uint32_t a, uint32_t b, uint32_t c) {
  const double exact = double{half_to_float(a)} * half_to_float(b) + half_to_float(c);
  constexpr uint64_t kBelowFloat = (1 << 29) - 1;
  const auto bits = std::bit_cast<uint64_t>(exact);
  const uint64_t odd = (bits | ((bits & kBelowFloat) + kBelowFloat)) & ~kBelowFloat;
  return to_half(static_cast<float>(std::bit_cast<double>(odd))).bits;
}

float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? value * 0 : value; }

}  // namespace

int thread_index() { return Machine::running().thread().index; }
int block_threads() { return Machine::running().block_threads(); }
int block_x() { return static_cast<int>(Machine::running().block().x); }
int block_y() { return static_cast<int>(Machine::running().block().y); }
int block_z() { return static_cast<int>(Machine::running().block().z); }
uint8_t* shared_memory() { return Machine::running().shared_memory(); }
void check_read(const void* at, size_t bytes) { Machine::running().check_read(at, bytes); }
void check_write(const void* at, size_t bytes) { Machine::running().check_write(at, bytes); }

void await_earlier_launch() {
  Machine& machine = Machine::running();
  if (!machine.options().faults.ignores_awaits) machine.thread().is_early = false;
}

void sync_block(int line) { Machine::running().meet_block(line); }

void copy_async(void* to, const void* from) {
  Machine& machine = Machine::running();
  machine.check_shared(to, kCopyBytes);
  machine.check_global(from, kCopyBytes);
  if (machine.options().landing == Landing::kAtOnce) {
    std::memcpy(to, from, kCopyBytes);
  } else {
    std::memset(to, kPoison, kCopyBytes);
    machine.thread().copies.push_back({to, from, machine.thread().committed_groups});
  }
}

void commit_copies() { ++Machine::running().thread().committed_groups; }

void wait_for_all_but(int pending) {
  Thread& thread = Machine::running().thread();
  const bool dropped = Machine::running().options().faults.dropped_waits;
  std::erase_if(thread.copies, [&](const Thread::Copy& copy) {
    const bool lands = copy.group < thread.committed_groups - pending;
    if (lands && !dropped) std::memcpy(copy.to, copy.from, kCopyBytes);
    return lands;
  });
}

uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  const uint64_t both = uint64_t{b} << 32 | a;
  uint32_t out = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = static_cast<int8_t>(both >> (selector % 8 * 8));
    out |= uint32_t{static_cast<uint8_t>(byte >> (selector / 8 % 2 * 7))} << (8 * i);
  }
  return out;
}

int dot4(uint32_t a, uint32_t b, int sum) {
  int products = 0;
  for (int i = 0; i < 32; i += 8)
    products += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
  return static_cast<int>(int64_t{sum} + products);
}

uint32_t pack_halves(float low, float high) {
  return uint32_t{to_half(high).bits} << 16 | to_half(low).bits;
}

float half_to_float(uint32_t bits) { return to_float(Half{static_cast<uint16_t>(bits)}); }

// A float has over twice the bits of a half, so rounding a sum twice is harmless.
uint32_t add_halves(uint32_t a, uint32_t b) {
  return pack_halves(half_to_float(a) + half_to_float(b),
                     half_to_float(a >> 16) + half_to_float(b >> 16));
}

uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
  return fma_half(a >> 16, b >> 16, c >> 16) << 16 | fma_half(a, b, c);
}

float reciprocal(float value) { return flushed(1 / flushed(value)); }
float power_of_two(float value) { return flushed(std::exp2(value)); }

void sin_cos_pi(float value, float& sine, float& cosine) {
  sine = static_cast<float>(std::sin(std::numbers::pi * value));
  cosine = static_cast<float>(std::cos(std::numbers::pi * value));
}

}  // namespace tileq::cuda::emulator
