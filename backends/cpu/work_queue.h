#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace tileq::cpu {

struct alignas(64) Counter {
  std::atomic<int64_t> value = 0;
};

// One thread's part in dealing out work items, which never waits. Once every thread has made the
// same call, body(0) to body(items - 1) have each run once.
struct WorkQueue {
  Counter* cursors;  // One for each thread, all starting at zero.
  int index;
  int count;

  // Each thread streams through its own consecutive range, which suits the prefetchers, and then
  // helps with those 1, 2, 4 and so on after it. Looking at every other's cursor would take longer
  // than most items do, once there are many threads.
  template <class Body>
  void take(int64_t items, const Body& body) const {
    for (int turn = 0; turn < count; turn += std::max(turn, 1)) {
      const int owner = (index + turn) % count;
      const int64_t first = (items * owner + count - 1) / count;
      const int64_t size = (items * (owner + 1) + count - 1) / count - first;
      std::atomic<int64_t>& taken = cursors[owner].value;
      while (size > 0 && taken.load(std::memory_order_relaxed) < size) {
        const int64_t item = taken.fetch_add(1, std::memory_order_relaxed);
        if (item < size) body(first + item);
      }
    }
  }

  // The items are started in order, so that the last can be made small.
  template <class Body>
  void take_in_order(int64_t items, const Body& body) const {
    std::atomic<int64_t>& taken = cursors[0].value;
    for (int64_t item; (item = taken.fetch_add(1, std::memory_order_relaxed)) < items;) body(item);
  }
};

}  // namespace tileq::cpu
