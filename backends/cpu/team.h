// Threads that stay in one parallel region for a whole run of the graph.
//
// A run is a series of phases with a barrier between each two. A worker waits only when it starts a
// phase, so the last needs no barrier, and neither do small jobs that one thread does in a row.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <omp.h>

#include "backends/cpu/backend.h"
#include "backends/cpu/work_queue.h"
#include "base/cancel.h"
#include "base/error.h"

namespace tileq::cpu {

class Team {
 public:
  class Worker;

  explicit Team(const Options& options);

  // Calls work(worker) on every thread. It must not throw. In a CancelScope, all workers may leave
  // it at a barrier, and Cancelled is then thrown.
  template <class Work>
  void run(const Work& work);
  // Of all the runs so far.
  int64_t barriers() const { return phase_.value; }

 private:
  static constexpr int kPhaseQueues = 4;

  NodeShares shares_;
  std::shared_ptr<const NumaNodes> numa_;
  int spins_;  // Before a waiting thread lets others run.
  // How many items have been taken from each thread's range, for each queue. Odd and even phases
  // have their own, so that one set can be reset while the other is in use.
  std::vector<Counter> cursors_;
  std::vector<Counter> arrivals_;  // The barrier's tree, level by level.
  Counter phase_;
  const std::atomic<bool>* cancel_flag_ = nullptr;
  bool is_cancelled_ = false;  // Set only while all other workers wait, so that they agree.
};

// All workers make the same calls in the same order. What a phase writes may be read only inside a
// later one's work, or after wait().
class Team::Worker {
 public:
  Worker(Team& team, int index, int count);

  int index() const { return index_; }
  int count() const { return count_; }

  // Starts a phase whose work is dealt out.
  WorkQueue queue();
  // More work for that phase, which neither reads nor overwrites what the rest of it uses.
  WorkQueue queue_beside();
  // Returns when all work so far is done.
  void wait();

  // body(0) to body(items - 1), shared among the workers.
  template <class Body>
  void for_each(int64_t items, const Body& body) {
    if (items <= 1) return alone(items, body);
    queue().take(items, body);
  }
  // The same for work that is too little to repay a barrier. The first worker does it all.
  template <class Body>
  void alone(int64_t items, const Body& body) {
    if (queues_ > 0) wait();
    is_alone_ = true;
    for (int64_t item = 0; index_ == 0 && item < items; ++item) body(item);
  }

 private:
  Counter* cursors(int queue) const;
  bool arrives_last();

  Team& team_;
  int index_;
  int count_;
  int64_t phase_;
  // What this phase has had so far.
  int queues_ = 0;
  bool is_alone_ = false;
};

template <class Work>
void Team::run(const Work& work) {
  cancel_flag_ = CancelScope::flag();
  is_cancelled_ = false;
  for (Counter& cursor : cursors_) {
    if (cursor.value != 0) cursor.value = 0;  // Most stay in their own threads' caches.
  }
#pragma omp parallel num_threads(shares_.threads)
  {
    Worker worker(*this, omp_get_thread_num(), omp_get_num_threads());
    try {
      work(worker);
    } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): thrown again below.
    }
  }
  if (numa_) numa_->release_thread();  // The caller's thread was the first worker.
  if (is_cancelled_ || (cancel_flag_ != nullptr && *cancel_flag_)) throw Cancelled();
}

}  // namespace tileq::cpu
