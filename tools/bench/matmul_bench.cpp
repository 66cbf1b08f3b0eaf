#include "tools/bench/matmul_bench.h"

#include <cmath>
#include <numeric>
#include <random>

#include "base/arithmetic.h"
#include "models/random_weights.h"

namespace tileq {

void OutlierChannels::enlarge(std::span<float> activations, int64_t columns) const {
  for (int64_t first = 0; first < std::ssize(activations); first += columns) {
    for (int64_t i = 0; i < count; ++i)
      activations[first + i * columns / count + 7 * (i + 1) % (columns / count)] *= size;
  }
}

void OutlierChannels::shrink(std::span<float> weights, int64_t columns) const {
  OutlierChannels{count, 1 / size}.enlarge(weights, columns);
}

Tensor gaussian_matrix(const Format& format, int64_t rows, int64_t columns, int threads,
                       uint32_t seed, const OutlierChannels& outliers) {
  const Tensor source = gaussian_tensor("matrix", columns, rows, seed);
  check_shape(source);
  Tensor shrunk = source;
  shrunk.read_rows = [&](int64_t first, int64_t count, uint8_t* out) {
    std::vector<float> weights = source.decode(first, count);
    outliers.shrink(weights, columns);
    std::memcpy(out, weights.data(), weights.size() * sizeof(float));
  };
  return tensor_in_memory(source.name, format, source.shape,
                          encoded_by_sampling(shrunk, format, threads).read(0, rows, threads));
}

void fill_activations(std::span<float> x, uint32_t seed) {
  constexpr size_t kPeriod = 1048573;  // A prime, so that no two tokens are alike.
  fill_gaussian(x.first(std::min(x.size(), kPeriod)), seed);
  for (size_t i = kPeriod; i < x.size(); ++i) x[i] = x[i - kPeriod];
}

Tensor with_act_order(Tensor matrix) {
  matrix.column_order.resize(matrix.columns());
  std::iota(matrix.column_order.begin(), matrix.column_order.end(), 0);
  std::ranges::shuffle(matrix.column_order, std::mt19937(1));
  return matrix;
}

double relative_error(const Multiply& multiply, const Tensor& matrix, int64_t tokens,
                      const OutlierChannels& outliers) {
  constexpr int64_t kLeastOutputs = 4096;
  const int64_t columns = matrix.columns();
  const int64_t enough = std::clamp<int64_t>(16 * kLeastOutputs / tokens, 8, 64);
  const int64_t rows =
      std::min(matrix.rows(), std::max(enough, ceil_div(kLeastOutputs, 16 * tokens)));
  // Spread over the matrix, and over the places within a tile.
  const auto sampled = [step = matrix.rows() / rows](int64_t r) { return r * step + r % step; };
  // So are tokens, if there are many.
  const int64_t token_step = tokens / 1024 | 1;
  std::vector<std::vector<float>> weights;
  for (int64_t r = 0; r < rows; ++r) weights.push_back(matrix.decode(sampled(r), 1));

  std::vector<float> x(tokens * columns);
  double squared_error = 0;
  double squared_product = 0;
  for (int64_t outputs = 0; outputs < kLeastOutputs;
       outputs += rows * ceil_div(tokens, token_step)) {
    fill_activations(x, static_cast<uint32_t>(outputs));
    outliers.enlarge(x, columns);
    const auto result = multiply(x);
    for (int64_t t = 0; t < tokens; t += token_step) {
      for (int64_t r = 0; r < rows; ++r) {
        double product = 0;
#pragma omp simd reduction(+ : product)
        for (int64_t j = 0; j < columns; ++j) product += double{weights[r][j]} * x[t * columns + j];
        squared_error += std::pow(result[t * matrix.rows() + sampled(r)] - product, 2);
        squared_product += product * product;
      }
    }
  }
  return std::sqrt(squared_error / squared_product);
}

double relative_error(Program& program, const Tensor& matrix, int64_t tokens,
                      const OutlierChannels& outliers) {
  return relative_error(
      [&](std::span<const float> x) { return program.run({.count = tokens, .rows = x}); }, matrix,
      tokens, outliers);
}

int64_t BenchSize::copies(const Tensor& matrix) const {
  return std::clamp<int64_t>(ceil_div(bytes, matrix.bytes()), 1, 4096);
}

}  // namespace tileq
