#pragma once

#include "backends/cpu/backend.h"
#include "base/buffer.h"

namespace tileq {

// What the CPU's threads can do in a second at best. Each call measures it anew.
class CpuCeilings {
 public:
  using Spin = int64_t (*)(int64_t rounds);  // One of cpu::Kernels.

  // `bytes` are read, and should be far more than the cache holds.
  CpuCeilings(const cpu::Options& options, int64_t bytes);

  // A multiply-add is two.
  double operations(Spin spin) const;
  double bytes() const;

 private:
  Isa isa_;
  int threads_;
  Buffer memory_;
};

}  // namespace tileq
