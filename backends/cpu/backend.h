#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/plan.h"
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
};

// Its results do not depend on the number of threads.
std::unique_ptr<Backend> make_backend(const Options& options);

}  // namespace tileq::cpu
