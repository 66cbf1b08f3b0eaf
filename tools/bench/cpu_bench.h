#pragma once

#include "backends/cpu/backend.h"
#include "tools/bench/matmul_bench.h"

namespace tileq {

// Its ceilings are a loop of bare multiply-adds and a plain read, on all the threads together.
std::unique_ptr<MatmulBench> make_cpu_bench(const cpu::Options& options, const Tensor& matrix,
                                            const BenchSize& size);

}  // namespace tileq
