#include "backends/cpu/team.h"

#include <algorithm>
#include <thread>

namespace tileq::cpu {
namespace {

// Updates of one counter take turns, so at most this many threads share one.
constexpr int kBranches = 8;

// Most waits are a few microseconds, far less than sleeping would cost. With more threads than
// CPUs, the thread that is waited for may need the waiter's.
int spins_for(int threads) { return threads > usable_cpus() ? 0 : 1000; }

}  // namespace

Team::Team(const Options& options)
    : shares_(options.shares()),
      numa_(options.numa),
      spins_(spins_for(options.threads)),
      cursors_(size_t{2} * kPhaseQueues * options.threads),
      arrivals_(options.threads) {}

Team::Worker::Worker(Team& team, int index, int count)
    : team_(team), index_(index), count_(count), phase_(team.phase_.value) {
  if (team.numa_) team.numa_->bind_thread(team.shares_.node_of(index));
}

Counter* Team::Worker::cursors(int queue) const {
  return &team_.cursors_[(phase_ % 2 * kPhaseQueues + queue) * team_.shares_.threads];
}

WorkQueue Team::Worker::queue() {
  wait();
  return queue_beside();
}

WorkQueue Team::Worker::queue_beside() {
  if (is_alone_ || queues_ == kPhaseQueues) wait();
  return {cursors(queues_++), index_, count_};
}

// The last of each group to arrive goes on to the level above.
bool Team::Worker::arrives_last() {
  Counter* level = team_.arrivals_.data();
  for (int place = index_, width = count_; width > 1;) {
    const int group = place / kBranches;
    std::atomic<int64_t>& arrived = level[group].value;
    const int size = std::min(kBranches, width - group * kBranches);
    if (arrived.fetch_add(1, std::memory_order_acq_rel) != size - 1) return false;
    arrived.store(0, std::memory_order_relaxed);
    place = group;
    width = (width + kBranches - 1) / kBranches;
    level += width;
  }
  return true;
}

void Team::Worker::wait() {
  if (queues_ == 0 && !is_alone_) return;
  const int64_t next = phase_ + 1;
  if (arrives_last()) {
    if (team_.cancel_flag_ != nullptr && *team_.cancel_flag_) team_.is_cancelled_ = true;
    team_.phase_.value.store(next, std::memory_order_release);
  }
  for (int64_t spin = 0; team_.phase_.value.load(std::memory_order_acquire) != next; ++spin) {
    if (spin >= team_.spins_) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  for (; queues_ > 0; --queues_)
    cursors(queues_ - 1)[index_].value.store(0, std::memory_order_relaxed);
  is_alone_ = false;
  phase_ = next;
  if (team_.is_cancelled_) throw Cancelled();
}

}  // namespace tileq::cpu
