// What the kernels are measured against: dequantize the whole matrix to fp16, and call cuBLAS.
#pragma once

#include "backends/cuda/device.h"
#include "tools/evaluate/matmul_bench.h"

namespace tileq {

// Refuses, with the reason, if the library cannot be had.
void load_cublas();

// For a quantized matrix.
std::unique_ptr<MatmulBench> make_cublas_bench(std::shared_ptr<cuda::Device> device,
                                               const Tensor& matrix, const BenchSize& size,
                                               int threads);

}  // namespace tileq
