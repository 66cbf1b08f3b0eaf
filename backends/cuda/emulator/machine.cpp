#include "backends/cuda/emulator/machine.h"

#include <algorithm>
#include <numeric>

#include "backends/cuda/emulator/primitives.h"
#include "base/error.h"

namespace tileq::cuda::emulator {
namespace {

void check_alignment(const void* at, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(at) & (bytes - 1)) != 0) {
    fail("an access of ", bytes, " bytes is misaligned");
  }
}

std::string state_of(const Thread& thread) {
  if (!thread.fiber.in_job()) return concat("thread ", thread.index, " has ended");
  return concat("thread ", thread.index, " waits for its ",
                thread.instruction == nullptr ? "block" : "warp", " at line ", thread.line);
}

void check_together(const Thread& a, const Thread& b) {
  if (a.fiber.in_job() != b.fiber.in_job() ||
      (a.fiber.in_job() && (a.instruction != b.instruction || a.line != b.line))) {
    fail(state_of(a), ", but ", state_of(b));
  }
}

}  // namespace

Machine::Machine(const Options& options, std::shared_ptr<Memory> memory)
    : options_(options),
      memory_(std::move(memory)),
      engine_(options.seed),
      shared_memory_(std::make_shared<Memory>()->allocate(options.shared_bytes)) {}

std::vector<int64_t> Machine::in_order(int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (options_.order == Order::kBackward) std::reverse(order.begin(), order.end());
  if (options_.order == Order::kShuffled) std::shuffle(order.begin(), order.end(), engine_);
  return order;
}

void Machine::run(const KernelCode& code, const Launch& shape, const void* arguments) {
  running_ = this;
  code_ = code;
  shape_ = shape;
  arguments_ = arguments;
  shared_ = {reinterpret_cast<uintptr_t>(shared_memory()), static_cast<size_t>(shape.shared_bytes)};
  barrier_lines_.clear();
  while (std::ssize(threads_) < shape.threads) {
    threads_.emplace_back(static_cast<int>(threads_.size()), [this] {
      reinterpret_cast<Entry>(const_cast<void*>(code_.entry))(arguments_);
      if (!thread().copies.empty()) fail("a thread ended before its copies had landed");
    });
  }
  const Grid& grid = shape.grid;
  try {
    for (const int64_t i : in_order(grid.x * grid.y * grid.z)) {
      block_ = {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y};
      run_block();
    }
  } catch (const Error& error) {
    threads_.clear();
    fail("kernel '", code.name, "', block (", block_.x, ", ", block_.y, ", ", block_.z,
         "): ", error.what());
  }
}

void Machine::run_block() {
  std::fill_n(shared_memory(), shape_.shared_bytes, kPoison);
  do {
    lanes_ = in_order(kWarpLanes);
    for (const int64_t warp : in_order(shape_.threads / kWarpLanes)) run_warp(warp);
    for (int i = kWarpLanes; i < shape_.threads; i += kWarpLanes) {
      check_together(threads_[0], threads_[i]);
    }
  } while (threads_[0].fiber.in_job());
}

// Until it reaches the block's barrier, or ends.
void Machine::run_warp(int64_t warp) {
  std::array<Thread*, kWarpLanes> lanes;
  for (int i = 0; i < kWarpLanes; ++i) lanes[i] = &threads_[warp * kWarpLanes + i];
  while (true) {
    for (const int64_t lane : lanes_) {
      thread_ = lanes[lane];
      thread_->fiber.resume();
    }
    std::array<void*, kWarpLanes> operands;
    for (int i = 0; i < kWarpLanes; ++i) {
      check_together(*lanes[0], *lanes[i]);
      operands[i] = lanes[i]->operands;
    }
    if (!thread_->fiber.in_job() || thread_->instruction == nullptr) return;
    thread_->instruction(operands);
  }
}

void Machine::meet_warp(WarpInstruction instruction, void* operands, int line) {
  thread_->instruction = instruction;
  thread_->operands = operands;
  thread_->line = line;
  thread_->fiber.pause();
}

void Machine::meet_block(int line) {
  const auto rank = std::ranges::find(barrier_lines_, line) - barrier_lines_.begin();
  if (rank == std::ssize(barrier_lines_)) barrier_lines_.push_back(line);
  if (rank != options_.faults.dropped_barrier) meet_warp(nullptr, nullptr, line);
}

void Machine::check_shared(const void* at, size_t bytes) const {
  check_alignment(at, bytes);
  if (!shared_.holds(at, bytes)) fail("an access is out of the bounds of shared memory");
}

void Machine::check_global(const void* at, size_t bytes) const {
  check_alignment(at, bytes);
  memory_->check(at, bytes);
}

void Machine::check_either(const void* at, size_t bytes) const {
  check_alignment(at, bytes);
  if (!shared_.holds(at, bytes)) memory_->check(at, bytes);
}

}  // namespace tileq::cuda::emulator
