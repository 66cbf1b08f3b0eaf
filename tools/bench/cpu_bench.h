#pragma once

#include "backends/cpu/backend.h"
#include "tools/bench/matmul_bench.h"

namespace tileq {

// Its ceilings are a loop of bare multiply-adds and a plain read, on all the threads together.
std::unique_ptr<MatmulBench> make_cpu_bench(const cpu::Options& options, const Tensor& matrix,
                                            const BenchSize& size);

struct BenchExperts {
  int64_t count = 1;
  int64_t used = 1;  // By each token.
};

// It times the routing, the sorting and the products of a mixture, whose every expert is `matrix`.
std::unique_ptr<MatmulBench> make_experts_bench(const cpu::Options& options, const Tensor& matrix,
                                                const BenchSize& size, const BenchExperts& experts);

}  // namespace tileq
