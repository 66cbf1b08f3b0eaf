// A GPU in software, which runs the real kernels one block at a time with a fiber for each thread.
// It is strict: what a GPU might get away with, it refuses or makes visible in the results.
#pragma once

#include <memory>

#include "backends/cuda/device.h"

namespace tileq::cuda::emulator {

// Of blocks, of warps and of lanes. A warp always runs as far ahead of the others as it can.
enum class Order { kForward, kBackward, kShuffled };

// When an asynchronous copy lands. Late ones expose early reads, and early ones early reuse.
enum class Landing { kAtWait, kAtOnce };

// Mistakes to plant in whatever kernel runs, to prove that the tests would notice them.
struct Faults {
  int dropped_barrier = -1;  // Counting a launch's barriers in the order that they are first met.
  bool dropped_waits = false;
  bool swapped_registers = false;  // The first two of each mma's A operand.
  // Likewise among its fences, commits, arrivals and waits for wgmma or for a phase.
  int dropped_signal = -1;
  uint64_t descriptor_error = 0;  // Bits to flip in each of wgmma's.
  // A device on which the path does not work.
  bool ignores_awaits = false;
  bool replays_nothing = false;
};

struct Options {
  Order order = Order::kForward;
  uint32_t seed = 1;
  Landing landing = Landing::kAtWait;
  int multiprocessors = 3;
  int shared_bytes = 99 << 10;  // The least of any GPU since sm_80.
  int64_t memory_bytes = int64_t{16} << 30;
  bool has_wgmma = false;
  bool has_dependent_launch = false;
  Faults faults{};
};

// Those options, with all that sm_90 has.
constexpr Options as_sm_90(Options options = {}) {
  options.shared_bytes = 227 << 10;
  options.has_wgmma = options.has_dependent_launch = true;
  return options;
}

// Each has a memory of its own, and refuses addresses in another's.
std::shared_ptr<Device> open(const Options& options = {});

}  // namespace tileq::cuda::emulator
