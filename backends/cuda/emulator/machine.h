// Schedules the threads of a launch.
#pragma once

#include <array>
#include <deque>
#include <random>
#include <span>
#include <vector>

#include "backends/cuda/emulator/async_units.h"
#include "backends/cuda/emulator/emulator.h"
#include "backends/cuda/emulator/fiber.h"
#include "backends/cuda/emulator/memory.h"

namespace tileq::cuda::emulator {

// Computes an instruction for a whole warp, in place, given each lane's operands. It returns false
// if the warp has to wait, and is then tried again.
using WarpInstruction = bool (*)(std::span<void* const, kWarpLanes> operands);

struct Thread {
  struct Copy {
    void* to;
    const void* from;
    int64_t group;
  };

  explicit Thread(int place, std::function<void()> job) : index(place), fiber(std::move(job)) {}

  int index;
  // Why it has paused. A null instruction is the block's barrier.
  WarpInstruction instruction = nullptr;
  int line = 0;
  void* operands = nullptr;
  bool is_early = false;     // The launch before may not have ended.
  std::vector<Copy> copies;  // Those that have not landed.
  int64_t committed_groups = 0;
  Fiber fiber;
};

class Machine {
 public:
  Machine(const Options& options, std::shared_ptr<Memory> memory);

  void run(const KernelCode& code, const Launch& shape, const void* arguments, bool overlaps);

  // The rest is for the primitives, on the running thread's fiber.
  static Machine& running() { return *running_; }
  const Options& options() const { return options_; }
  Thread& thread() const { return *thread_; }
  int block_threads() const { return shape_.threads; }
  const Grid& block() const { return block_; }
  uint8_t* shared_memory() const { return shared_memory_; }
  AsyncUnits& async_units() { return async_units_; }

  void check_shared(const void* at, size_t bytes) const;
  void check_global(const void* at, size_t bytes) const;
  void check_read(const void* at, size_t bytes) const;
  void check_write(const void* at, size_t bytes);
  // See Faults::dropped_signal.
  bool drops_signal(int line);
  // Both return once the others have arrived.
  void meet_block(int line);
  void meet_warp(WarpInstruction instruction, void* operands, int line);

 private:
  std::vector<int64_t> in_order(int64_t count);
  void run_block();
  void run_warps();
  bool run_warp(int64_t warp, bool& is_waiting);

  static inline thread_local Machine* running_ = nullptr;

  Options options_;
  std::shared_ptr<Memory> memory_;
  std::mt19937 engine_;
  Allocation shared_allocation_;
  uint8_t* shared_memory_;
  AsyncUnits async_units_;
  Region shared_;
  KernelCode code_;
  const void* arguments_ = nullptr;
  Launch shape_;
  bool overlaps_ = false;
  Grid block_;
  std::vector<int> barrier_lines_;
  std::vector<int> signal_lines_;
  std::vector<int64_t> lanes_;
  std::deque<Thread> threads_;
  Thread* thread_ = nullptr;
};

// Calls instruction(lanes) once all have come, with every lane's operands, and returns this one's.
// The instruction returns nothing, or else as a WarpInstruction does.
template <class Operands, class Instruction>
Operands execute(Operands operands, int line, Instruction /*stateless*/) {
  const WarpInstruction erased = [](std::span<void* const, kWarpLanes> all) {
    const auto lane = [all](int index) -> Operands& { return *static_cast<Operands*>(all[index]); };
    if constexpr (std::is_void_v<decltype(Instruction()(lane))>) {
      Instruction()(lane);
      return true;
    } else {
      return Instruction()(lane);
    }
  };
  Machine::running().meet_warp(erased, &operands, line);
  return operands;
}

}  // namespace tileq::cuda::emulator
