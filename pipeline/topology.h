// The cores and NUMA nodes that this process may use, as hwloc finds them.
#pragma once

#include <memory>
#include <string>

#include "backends/cpu/numa.h"

struct hwloc_topology;

namespace tileq {

class Topology {
 public:
  // Of this machine, or else of a made-up one in hwloc's notation, such as "numa:2 core:16 pu:2".
  // Nothing is ever bound on that.
  explicit Topology(const std::string& made_up = "");
  // This machine's, as it was at the first call.
  static const Topology& own();

  // Physical ones.
  int cores() const;
  // Those that have any of the CPUs.
  std::shared_ptr<const cpu::NumaNodes> all_nodes() const;
  // Only the one that the calling thread is on.
  std::shared_ptr<const cpu::NumaNodes> current_node() const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
};

// OMP_NUM_THREADS, or else default_threads(), but no more than one for each physical core. A second
// thread on a core shares its multipliers and its caches, and only adds to the waiting.
int usual_threads();

}  // namespace tileq
