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
};

struct Options {
  Order order = Order::kForward;
  uint32_t seed = 1;
  Landing landing = Landing::kAtWait;
  int multiprocessors = 3;
  int shared_bytes = 99 << 10;  // The least of any GPU since sm_80.
  int64_t memory_bytes = int64_t{16} << 30;
  Faults faults{};
};

std::shared_ptr<Device> open(const Options& options = {});

}  // namespace tileq::cuda::emulator
