#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "ggml/backend.h"

namespace tileq {

// Channels, spread over the row, whose activations are `size` times the others', and whose weights
// are as much smaller.
struct OutlierChannels {
  int64_t count = 0;  // At most the number of columns.
  float size = 1000;

  // Both take whole rows.
  void enlarge(std::span<float> activations, int64_t columns) const;
  void shrink(std::span<float> weights, int64_t columns) const;
};

// Gaussian weights, quantized. See encoded_by_sampling.
Tensor gaussian_matrix(const Format& format, int64_t rows, int64_t columns, int threads,
                       uint32_t seed = 1, const OutlierChannels& outliers = {});

// A grouped matrix, with its columns shuffled.
Tensor with_act_order(Tensor matrix);

// Gaussian values. They repeat after a million, since drawing more would outlast a GPU's products.
void fill_activations(std::span<float> x, uint32_t seed);

// The RMS difference from an fp64 product of the decoded weights, over the RMS of that product, for
// Gaussian activations and at least 4096 outputs. What is measured must yield `matrix` times its
// input.
using Multiply = std::function<std::span<const float>(std::span<const float> x)>;
double relative_error(const Multiply& multiply, const Tensor& matrix, int64_t tokens,
                      const OutlierChannels& outliers = {});
double relative_error(Program& program, const Tensor& matrix, int64_t tokens,
                      const OutlierChannels& outliers = {});

struct BenchSize {
  int64_t tokens = 1;  // At most.
  int64_t bytes = 1;   // Of all the copies together: enough to outgrow the cache.
  OutlierChannels outliers{};

  int64_t copies(const Tensor& matrix) const;
};

// One matrix, in many copies. The matrix has to outlive it.
class MatmulBench {
 public:
  virtual ~MatmulBench() = default;

  virtual std::string_view method(int64_t tokens) const = 0;
  virtual int shared_bytes(int64_t /*tokens*/) const { return 0; }  // For each block of our kernel.
  // Of the weights as it reads them, if not as the matrix has them.
  virtual std::optional<int64_t> weight_bytes() const { return {}; }
  virtual double error(int64_t tokens) = 0;
  // Of one product, with the rounding of its activations, averaged over the copies.
  virtual double seconds(int64_t tokens) = 0;

  // What the hardware can do in a second at best. A multiply-add is two operations.
  virtual double ceiling_of_operations(int64_t tokens) = 0;
  virtual double ceiling_of_bytes() = 0;
};

}  // namespace tileq
