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

// Of a line among those that have been met.
int64_t rank_of(int line, std::vector<int>& lines) {
  const auto rank = std::ranges::find(lines, line) - lines.begin();
  if (rank == std::ssize(lines)) lines.push_back(line);
  return rank;
}

constexpr int kSharedAlignment = 1024;

}  // namespace

Machine::Machine(const Options& options, std::shared_ptr<Memory> memory)
    : options_(options),
      memory_(std::move(memory)),
      engine_(options.seed),
      shared_allocation_(
          std::make_shared<Memory>()->allocate(options.shared_bytes + kSharedAlignment)),
      shared_memory_(shared_allocation_.get() +
                     -reinterpret_cast<uintptr_t>(shared_allocation_.get()) % kSharedAlignment) {}

std::vector<int64_t> Machine::in_order(int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (options_.order == Order::kBackward) std::reverse(order.begin(), order.end());
  if (options_.order == Order::kShuffled) std::shuffle(order.begin(), order.end(), engine_);
  return order;
}

void Machine::run(const KernelCode& code, const Launch& shape, const void* arguments,
                  bool overlaps) {
  running_ = this;
  overlaps_ = overlaps;
  code_ = code;
  shape_ = shape;
  arguments_ = arguments;
  shared_ = {reinterpret_cast<uintptr_t>(shared_memory()), static_cast<size_t>(shape.shared_bytes)};
  barrier_lines_.clear();
  signal_lines_.clear();
  while (std::ssize(threads_) < shape.threads) {
    threads_.emplace_back(static_cast<int>(threads_.size()), [this] {
      thread().is_early = overlaps_;
      reinterpret_cast<Entry>(const_cast<void*>(code_.entry))(arguments_);
      if (!thread().copies.empty()) fail("a thread ended before its copies had landed");
      if (thread().is_early) fail("a thread ended without awaiting the launch before it");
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
  async_units_.start_block(shared_memory(), shape_);
  do {
    lanes_ = in_order(kWarpLanes);
    run_warps();
    for (int i = kWarpLanes; i < shape_.threads; i += kWarpLanes) {
      check_together(threads_[0], threads_[i]);
    }
  } while (threads_[0].fiber.in_job());
  async_units_.end_block();
}

// Until each has reached the block's barrier, or ended.
void Machine::run_warps() {
  std::vector<std::pair<int64_t, bool>> left;
  for (const int64_t warp : in_order(shape_.threads / kWarpLanes)) left.emplace_back(warp, false);
  while (!left.empty()) {
    bool has_moved = false;
    for (auto& [warp, is_waiting] : left) has_moved |= run_warp(warp, is_waiting);
    if (!has_moved) fail(state_of(threads_[left[0].first * kWarpLanes]), ", for ever");
    std::erase_if(left, [](const auto& entry) { return !entry.second; });
  }
}

// As far as it can go. Returns whether it went anywhere.
bool Machine::run_warp(int64_t warp, bool& is_waiting) {
  std::array<Thread*, kWarpLanes> lanes;
  for (int i = 0; i < kWarpLanes; ++i) lanes[i] = &threads_[warp * kWarpLanes + i];
  for (bool has_moved = false;; has_moved = true) {
    for (int i = 0; i < kWarpLanes && !is_waiting; ++i) {
      thread_ = lanes[lanes_[i]];
      thread_->fiber.resume();
      has_moved = true;
    }
    std::array<void*, kWarpLanes> operands;
    for (int i = 0; i < kWarpLanes; ++i) {
      check_together(*lanes[0], *lanes[i]);
      operands[i] = lanes[i]->operands;
    }
    thread_ = lanes[0];
    if (!thread_->fiber.in_job() || thread_->instruction == nullptr) return true;
    is_waiting = !thread_->instruction(operands);
    if (is_waiting) return has_moved;
  }
}

void Machine::meet_warp(WarpInstruction instruction, void* operands, int line) {
  thread_->instruction = instruction;
  thread_->operands = operands;
  thread_->line = line;
  thread_->fiber.pause();
}

void Machine::meet_block(int line) {
  if (rank_of(line, barrier_lines_) != options_.faults.dropped_barrier)
    meet_warp(nullptr, nullptr, line);
}

bool Machine::drops_signal(int line) {
  return rank_of(line, signal_lines_) == options_.faults.dropped_signal;
}

void Machine::check_shared(const void* at, size_t bytes) const {
  check_alignment(at, bytes);
  if (!shared_.holds(at, bytes)) fail("an access is out of the bounds of shared memory");
}

void Machine::check_global(const void* at, size_t bytes) const {
  check_alignment(at, bytes);
  if (*memory_->check(at, bytes).is_written && thread_->is_early)
    fail("a thread reads what kernels write before it awaits the launch before it");
}

void Machine::check_read(const void* at, size_t bytes) const {
  if (!shared_.holds(at, bytes)) return check_global(at, bytes);
  check_alignment(at, bytes);
}

void Machine::check_write(const void* at, size_t bytes) {
  check_alignment(at, bytes);
  if (shared_.holds(at, bytes)) return async_units_.note_write(at, thread_->index);
  *memory_->check(at, bytes).is_written = true;
  if (thread_->is_early) fail("a thread writes before it awaits the launch before it");
}

}  // namespace tileq::cuda::emulator
