#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "backends/cpu/numa.h"
#include "backends/method.h"
#include "base/cpu.h"
#include "base/parallel.h"
#include "ggml/backend.h"

namespace tileq::cpu {

struct Options {
  int threads = default_threads();
  Isa isa = default_isa();
  Precision precision = Precision::kFast;
  std::optional<Method> method{};  // Overrides the plan, for tests and benchmarks.
  // If false, mapped or borrowed weights stay in place, and each block is repacked whenever it is
  // used.
  bool repack = true;
  std::shared_ptr<const NumaNodes> numa{};  // Unless null, threads and panels are bound to these.

  NodeShares shares() const { return {numa ? std::min(numa->count(), threads) : 1, threads}; }
};

// Its results do not depend on the number of threads.
std::unique_ptr<Backend> make_backend(const Options& options);

// How many barriers the runs of one of that backend's executors have taken so far.
int64_t barriers_of(const Executor& executor);

struct LoadedGraph;

// Graphs that only ever run one at a time, and so share their working memory.
class GraphSet {
 public:
  // Loads its weights.
  void add(const Graph& graph, const Options& options);
  // An executor for each. A result is valid until any of them runs again.
  std::vector<std::unique_ptr<Executor>> start(const Limits& limits) const;

 private:
  std::vector<std::shared_ptr<const LoadedGraph>> graphs_;
};

}  // namespace tileq::cpu
