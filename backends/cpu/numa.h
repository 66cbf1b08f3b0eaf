// Keeping weights in the memory next to the threads that read them.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"

namespace tileq::cpu {

// The NUMA nodes that a backend may use, numbered from 0. Binding is only a hint, so it never
// fails.
class NumaNodes {
 public:
  virtual ~NumaNodes() = default;

  virtual int count() const = 0;
  virtual int cores() const = 0;  // Physical ones, on all of them.
  // From now on the calling thread runs on that node. It is called often, mostly to no effect.
  virtual void bind_thread(int node) const = 0;
  // It may run wherever it could before.
  virtual void release_thread() const = 0;
  // Whole pages, which have not been touched yet.
  virtual void bind_memory(void* start, int64_t bytes, int node) const = 0;
};

// Each node gets consecutive threads, and the blocks of every matrix that a WorkQueue deals to
// them.
struct NodeShares {
  int nodes = 1;  // At most `threads`.
  int threads = 1;

  int node_of(int thread) const { return thread * nodes / threads; }
  // For `nodes` it is the end.
  int64_t first_block(int node, int64_t blocks) const {
    return ceil_div(blocks * ceil_div(int64_t{node} * threads, nodes), threads);
  }
  int node_of_block(int64_t block, int64_t blocks) const {
    return nodes == 1 ? 0 : node_of(static_cast<int>(block * threads / blocks));
  }
};

}  // namespace tileq::cpu
