#include "backends/outliers.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/parallel.h"
#include "ggml/tensor.h"
#include "quants/decode.h"

namespace tileq {
namespace {

constexpr int64_t kSampledRows = 32;  // An energy is then within about a quarter.

float largest_size(std::span<const float> weights) {
  float largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t j = 0; j < weights.size(); ++j) largest = std::max(largest, std::fabs(weights[j]));
  return std::isfinite(largest) ? largest : 0;  // Such a matrix is refused when it is packed.
}

// Of the span at column `first`.
void estimate_span(const Format& format, std::span<const uint8_t* const> rows, int64_t first,
                   std::span<float> energies) {
  std::array<std::array<float, kSpanWeights>, kSampledRows> weights;
  std::array<float, kSampledRows> largest{};
  for (size_t r = 0; r < rows.size(); ++r) {
    const auto own = std::span(weights[r]).first(energies.size());
    decode_terms(format.coding, format.read_terms(rows[r], first, static_cast<int>(own.size())),
                 own);
    largest[r] = largest_size(own);
  }
  // A row counts by its size, as it does in a product's error. But none counts for more than the
  // median one, or a few would be the whole sample.
  auto sorted = largest;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(rows) / 2, std::greater());
  const float median = sorted[rows.size() / 2];
  float total = 0;
  for (size_t r = 0; r < rows.size(); ++r) {
    if (!std::isnormal(largest[r])) continue;
    const float inverse = 1 / std::max(largest[r], median);
    total += (largest[r] * inverse) * (largest[r] * inverse);
    for (size_t j = 0; j < energies.size(); ++j)
      energies[j] += (weights[r][j] * inverse) * (weights[r][j] * inverse);
  }
  if (total == 0) std::ranges::fill(energies, total = 1);
  for (float& energy : energies) energy /= total;
}

// In the order of the stored columns. `energies` start as zeros.
void estimate(const Tensor& stack, int64_t matrix, std::span<float> energies) {
  const int64_t samples = std::min(kSampledRows, stack.matrix_rows());
  const int64_t step = stack.matrix_rows() / samples;
  const uint8_t* whole = stack.in_place();
  std::vector<std::vector<uint8_t>> copies;
  std::vector<const uint8_t*> rows;
  for (int64_t i = 0; i < samples; ++i) {
    // Out of step with the heads, whose rows are often alike at one place.
    const int64_t row = matrix * stack.matrix_rows() + i * step + i % step;
    rows.push_back(whole != nullptr ? whole + row * stack.row_bytes()
                                    : copies.emplace_back(stack.read(row, 1)).data());
  }
  for (int64_t first = 0; first < stack.columns(); first += kSpanWeights) {
    estimate_span(*stack.format, rows, first,
                  energies.subspan(first, span_weights(stack.columns(), first)));
  }
}

}  // namespace

ColumnEnergies::ColumnEnergies(const Tensor& matrix, int threads) {
  if (!matrix.format->is_coded()) return;
  values_.resize(matrix.matrices() * matrix.columns());
  parallel_for(matrix.matrices() > 1 ? threads : 1, matrix.matrices(), [&](int64_t index) {
    estimate(matrix, index, std::span(values_).subspan(index * matrix.columns(), matrix.columns()));
  });
}

void ColumnEnergies::lower_to(const ColumnEnergies& other) {
  if (values_.empty()) values_ = other.values_;
  for (size_t j = 0; j < other.values_.size(); ++j)
    values_[j] = std::min(values_[j], other.values_[j]);
}

}  // namespace tileq
