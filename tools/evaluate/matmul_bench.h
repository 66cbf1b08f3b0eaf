#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/backend.h"
#include "base/buffer.h"
#include "ggml/backend.h"

namespace tileq {

// Gaussian weights, quantized.
Tensor gaussian_matrix(const Format& format, int64_t rows, int64_t columns, int threads,
                       uint32_t seed = 1);

// The RMS difference from an fp64 product of the decoded weights, over the RMS of that product, for
// Gaussian activations and at least 4096 outputs. The program's result must be `matrix` times its
// input.
double relative_error(Program& program, const Tensor& matrix, int64_t tokens);

// One matrix, in enough copies to outgrow the cache.
class MatmulBench {
 public:
  MatmulBench(const Backend& backend, Tensor matrix, int64_t max_tokens, int64_t total_bytes);

  // Of one product, with the quantizing of its activations, averaged over the copies.
  double seconds(int64_t tokens);
  double error(int64_t tokens) { return relative_error(*program_, matrix_, tokens); }

 private:
  Tensor matrix_;
  int64_t copies_;
  std::vector<float> input_;
  std::unique_ptr<Program> program_;
};

// What the CPU can do at best, with all the threads together. Each call measures afresh.
class CpuCeilings {
 public:
  CpuCeilings(const cpu::Options& options, int64_t bytes);

  // A multiply-add is two operations.
  double operations_per_second(cpu::Method method) const;
  double bytes_per_second() const;

 private:
  cpu::Options options_;
  Buffer memory_;
};

}  // namespace tileq
