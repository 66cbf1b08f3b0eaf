// Threads that stay in one parallel region for a whole run of the graph.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include <omp.h>

namespace tileq::cpu {

class Team {
 public:
  class Worker;

  explicit Team(int threads) : cursors_(2 * static_cast<size_t>(threads)) {}
  int threads() const { return static_cast<int>(cursors_.size() / 2); }

  // Calls work(worker) on every thread. It must not throw.
  template <class Work>
  void run(const Work& work);

 private:
  struct alignas(64) Counter {
    std::atomic<int64_t> value = 0;
  };

  // How many items have been taken from each thread's share. Odd and even phases have their own, so
  // that one set can be reset while the other is in use.
  std::vector<Counter> cursors_;
  Counter arrived_;
  Counter phase_;
};

class Team::Worker {
 public:
  Worker(Team& team, int index, int count)
      : team_(team), index_(index), count_(count), phase_(team.phase_.value) {}

  int index() const { return index_; }
  int count() const { return count_; }

  // All workers call this together. It calls body(0) to body(items - 1), once each, and returns
  // when all are done. Each thread streams through its own consecutive share, which suits the
  // prefetchers, and then helps with the others'.
  template <class Body>
  void share(int64_t items, const Body& body) {
    for (int turn = 0; turn < count_; ++turn) {
      const int owner = (index_ + turn) % count_;
      const int64_t first = (items * owner + count_ - 1) / count_;
      const int64_t size = (items * (owner + 1) + count_ - 1) / count_ - first;
      std::atomic<int64_t>& taken = cursor(owner, phase_);
      while (size > 0 && taken.load(std::memory_order_relaxed) < size) {
        const int64_t item = taken.fetch_add(1, std::memory_order_relaxed);
        if (item < size) body(first + item);
      }
    }
    finish_phase();
  }

  // Like share, but the items are started in order, so that the last can be made small.
  template <class Body>
  void share_in_order(int64_t items, const Body& body) {
    std::atomic<int64_t>& taken = cursor(0, phase_);
    for (int64_t item; (item = taken.fetch_add(1, std::memory_order_relaxed)) < items;) body(item);
    finish_phase();
  }

 private:
  std::atomic<int64_t>& cursor(int owner, int64_t phase) {
    return team_.cursors_[int64_t{2} * owner + phase % 2].value;
  }
  void finish_phase();

  Team& team_;
  int index_;
  int count_;
  int64_t phase_;
};

template <class Work>
void Team::run(const Work& work) {
  for (Counter& cursor : cursors_) cursor.value = 0;
#pragma omp parallel num_threads(threads())
  {
    Worker worker(*this, omp_get_thread_num(), omp_get_num_threads());
    work(worker);
  }
}

}  // namespace tileq::cpu
