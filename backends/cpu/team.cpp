#include "backends/cpu/team.h"

#include <thread>

namespace tileq::cpu {

// Most waits are a few microseconds, far less than sleeping would cost. A longer one may mean that
// there are more threads than cores, so the waiter then lets others run.
void Team::Worker::finish_phase() {
  constexpr int kSpins = 1000;
  const int64_t next = ++phase_;
  queue().cursors[index_].value.store(0, std::memory_order_relaxed);
  if (team_.arrived_.value.fetch_add(1, std::memory_order_acq_rel) == count_ - 1) {
    team_.arrived_.value.store(0, std::memory_order_relaxed);
    if (team_.cancel_flag_ != nullptr && *team_.cancel_flag_) team_.is_cancelled_ = true;
    team_.phase_.value.store(next, std::memory_order_release);
  }
  for (int64_t spin = 0; team_.phase_.value.load(std::memory_order_acquire) != next; ++spin) {
    if (spin >= kSpins) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  if (team_.is_cancelled_) throw Cancelled();
}

}  // namespace tileq::cpu
