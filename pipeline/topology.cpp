#include "pipeline/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/parallel.h"

namespace tileq {
namespace {

using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

CpuSet empty_set() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

// Memory without CPUs is listed beside the ordinary node that it is attached to, and after it.
std::vector<hwloc_obj_t> nodes_with_cpus(hwloc_topology_t topology) {
  std::vector<hwloc_obj_t> nodes;
  const CpuSet taken = empty_set();
  for (hwloc_obj_t node = nullptr;
       (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node)) != nullptr;) {
    if (hwloc_bitmap_isincluded(node->cpuset, taken.get()) != 0) continue;
    hwloc_bitmap_or(taken.get(), taken.get(), node->cpuset);
    nodes.push_back(node);
  }
  return nodes;
}

int cores_in(hwloc_topology_t topology, hwloc_const_cpuset_t cpus) {
  const int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
  return static_cast<int>(hwloc_get_nbobjs_inside_cpuset_by_depth(topology, cpus, depth));
}

struct Binding {
  hwloc_obj_t node = nullptr;
  CpuSet before = empty_set();
};

// The calling thread's.
Binding& binding() {
  thread_local Binding own;
  return own;
}

class HwlocNodes final : public cpu::NumaNodes {
 public:
  HwlocNodes(std::shared_ptr<hwloc_topology> topology, std::vector<hwloc_obj_t> nodes)
      : topology_(std::move(topology)), nodes_(std::move(nodes)) {}

  int count() const override { return static_cast<int>(nodes_.size()); }
  int cores() const override {
    int cores = 0;
    for (hwloc_obj_t node : nodes_) cores += cores_in(topology_.get(), node->cpuset);
    return cores;
  }
  void bind_thread(int node) const override {
    Binding& own = binding();
    if (own.node == nodes_[node]) return;
    if (own.node == nullptr)
      hwloc_get_cpubind(topology_.get(), own.before.get(), HWLOC_CPUBIND_THREAD);
    own.node = nodes_[node];
    hwloc_set_cpubind(topology_.get(), own.node->cpuset, HWLOC_CPUBIND_THREAD);
  }
  void release_thread() const override {
    if (std::exchange(binding().node, nullptr) != nullptr)
      hwloc_set_cpubind(topology_.get(), binding().before.get(), HWLOC_CPUBIND_THREAD);
  }
  // Without HWLOC_MEMBIND_STRICT, a full node overflows to the others.
  void bind_memory(void* start, int64_t bytes, int node) const override {
    hwloc_set_area_membind(topology_.get(), start, bytes, nodes_[node]->nodeset, HWLOC_MEMBIND_BIND,
                           HWLOC_MEMBIND_BYNODESET);
  }

 private:
  std::shared_ptr<hwloc_topology> topology_;
  std::vector<hwloc_obj_t> nodes_;
};

}  // namespace

Topology::Topology(const std::string& made_up) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) throw std::bad_alloc();
  topology_.reset(topology, hwloc_topology_destroy);
  // Caches and devices would take long to list, and hwloc's x86 component visits every CPU.
  hwloc_topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_type_filter(topology, HWLOC_OBJ_CORE, HWLOC_TYPE_FILTER_KEEP_ALL);
  hwloc_topology_set_type_filter(topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
  hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  if (!made_up.empty() && hwloc_topology_set_synthetic(topology, made_up.c_str()) != 0)
    fail("'", made_up, "' does not describe a machine");
  if (hwloc_topology_load(topology) != 0) throw SystemError("cannot list this machine's cores");
  const CpuSet allowed = empty_set();
  if (hwloc_get_cpubind(topology, allowed.get(), HWLOC_CPUBIND_PROCESS) == 0)
    hwloc_topology_restrict(topology, allowed.get(), HWLOC_RESTRICT_FLAG_REMOVE_CPULESS);
}

const Topology& Topology::own() {
  static const Topology kOwn;
  return kOwn;
}

int Topology::cores() const {
  return cores_in(topology_.get(), hwloc_topology_get_topology_cpuset(topology_.get()));
}

std::shared_ptr<const cpu::NumaNodes> Topology::all_nodes() const {
  return std::make_shared<HwlocNodes>(topology_, nodes_with_cpus(topology_.get()));
}

std::shared_ptr<const cpu::NumaNodes> Topology::current_node() const {
  const CpuSet current = empty_set();
  hwloc_get_last_cpu_location(topology_.get(), current.get(), HWLOC_CPUBIND_THREAD);
  const std::vector<hwloc_obj_t> nodes = nodes_with_cpus(topology_.get());
  const auto found = std::ranges::find_if(nodes, [&](hwloc_obj_t node) {
    return hwloc_bitmap_intersects(node->cpuset, current.get()) != 0;
  });
  return std::make_shared<HwlocNodes>(topology_,
                                      std::vector{found == nodes.end() ? nodes[0] : *found});
}

int usual_threads() {
  // OpenMP may have bound this thread to one of its places, and hwloc would then see only that.
  const bool is_set = std::getenv("OMP_NUM_THREADS") != nullptr || threads_have_places();
  return is_set ? default_threads() : std::min(default_threads(), Topology::own().cores());
}

}  // namespace tileq
