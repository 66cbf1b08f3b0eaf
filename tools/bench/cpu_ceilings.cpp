#include "tools/bench/cpu_ceilings.h"

#include <atomic>
#include <cstring>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "pipeline/evaluate/statistics.h"

namespace tileq {

CpuCeilings::CpuCeilings(const cpu::Options& options, int64_t bytes)
    : isa_(options.isa),
      threads_(options.threads),
      memory_(round_up(bytes, int64_t{256} * threads_)) {
  std::memset(memory_.data(), 1, memory_.size());
}

double CpuCeilings::operations(Spin spin) const {
  std::atomic<int64_t> products = 0;
  const Stopwatch watch;
  parallel_for(threads_, int64_t{16} * threads_,
               [&](int64_t /*item*/) { products += spin(200000); });
  return 2 * static_cast<double>(products) / watch.seconds();
}

double CpuCeilings::bytes() const {
  const auto read = cpu::kernels_for(isa_).read_memory;
  const int64_t part = memory_.size() / threads_;
  const Stopwatch watch;
  parallel_for(threads_, threads_, [&](int64_t i) { read(memory_.data() + i * part, part); });
  return static_cast<double>(memory_.size()) / watch.seconds();
}

}  // namespace tileq
