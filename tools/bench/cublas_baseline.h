// What the kernels are measured against: cuBLAS, on fp16 weights with fp32 sums.
#pragma once

#include <array>

#include "backends/cuda/device.h"
#include "tools/bench/matmul_bench.h"

namespace tileq {

enum class CublasBaseline {
  kDequantizing,  // Each product first turns the whole matrix and the activations into fp16.
  kPlain,         // Both are fp16 already, as in a model that was never quantized.
};

inline constexpr std::array kCublasBaselines = {CublasBaseline::kDequantizing,
                                                CublasBaseline::kPlain};

constexpr std::string_view method_name(CublasBaseline baseline) {
  return baseline == CublasBaseline::kPlain ? "cublas-f16" : "cublas";
}

// Refuses, with the reason, if the library cannot be had.
void load_cublas();

// For a quantized matrix.
std::unique_ptr<MatmulBench> make_cublas_bench(std::shared_ptr<cuda::Device> device,
                                               CublasBaseline baseline, const Tensor& matrix,
                                               const BenchSize& size, int threads);

}  // namespace tileq
