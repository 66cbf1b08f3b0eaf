// Threads that stay in one parallel region for a whole run of the graph.
#pragma once

#include <cstdint>
#include <vector>

#include <omp.h>

#include "backends/cpu/work_queue.h"
#include "base/cancel.h"
#include "base/error.h"

namespace tileq::cpu {

class Team {
 public:
  class Worker;

  explicit Team(int threads) : cursors_(2 * static_cast<size_t>(threads)) {}
  int threads() const { return static_cast<int>(cursors_.size() / 2); }

  // Calls work(worker) on every thread. It must not throw. In a CancelScope, all workers may leave
  // it at the end of a phase, and Cancelled is then thrown.
  template <class Work>
  void run(const Work& work);

 private:
  // How many items have been taken from each thread's range. Odd and even phases have their own, so
  // that one set can be reset while the other is in use.
  std::vector<Counter> cursors_;
  const std::atomic<bool>* cancel_flag_ = nullptr;
  bool is_cancelled_ = false;  // Set only while all other workers wait, so that they agree.
  Counter arrived_;
  Counter phase_;
};

class Team::Worker {
 public:
  Worker(Team& team, int index, int count)
      : team_(team), index_(index), count_(count), phase_(team.phase_.value) {}

  int index() const { return index_; }
  int count() const { return count_; }

  // For one dealing, after which all workers call finish_phase.
  WorkQueue queue() const {
    return {&team_.cursors_[phase_ % 2 * team_.threads()], index_, count_};
  }
  // Waits for the others.
  void finish_phase();

  // All workers call this together. It returns when body(0) to body(items - 1) are done.
  template <class Body>
  void for_each(int64_t items, const Body& body) {
    queue().take(items, body);
    finish_phase();
  }

 private:
  Team& team_;
  int index_;
  int count_;
  int64_t phase_;
};

template <class Work>
void Team::run(const Work& work) {
  for (Counter& cursor : cursors_) cursor.value = 0;
  cancel_flag_ = CancelScope::flag();
  is_cancelled_ = false;
#pragma omp parallel num_threads(threads())
  {
    Worker worker(*this, omp_get_thread_num(), omp_get_num_threads());
    try {
      work(worker);
    } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): thrown again below.
    }
  }
  if (is_cancelled_) throw Cancelled();
}

}  // namespace tileq::cpu
