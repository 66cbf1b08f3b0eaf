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
constexpr float kMostRowSize = 3;     // Times the median.

float largest_size(std::span<const float> weights) {
  float largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t j = 0; j < weights.size(); ++j) largest = std::max(largest, std::fabs(weights[j]));
  return std::isfinite(largest) ? largest : 0;  // Such a matrix is refused when it is packed.
}

// The largest weight that the span's scales allow. Folding gives a byte's range to that, and with
// few levels it can be twice the largest that is there.
float reach_of(const Coding& coding, const Terms& terms, int count) {
  if (coding.has<FloatScales>()) return 0;  // Folded by other means.
  float largest = 0;
  for (int g = 0; g < count / coding.group_weights(); ++g) {
    const float top =
        terms.scale * coding.group_scale(terms, g) * static_cast<float>(coding.largest_level());
    const float minimum = coding.minimum(terms, g);
    largest = std::max({largest, std::fabs(top - minimum), std::fabs(minimum)});
  }
  return std::isfinite(largest) ? largest : 0;
}

using SpanValues = std::array<float, kSpanWeights>;

// A row counts by its size, as it does in a product's error, but only up to `limit`.
SpanValues mean_squares(std::span<const SpanValues> rows, std::span<const float> sizes,
                        float limit) {
  SpanValues sums{};
  float total = 0;
  for (size_t r = 0; r < rows.size(); ++r) {
    if (!std::isnormal(sizes[r])) continue;
    const float inverse = 1 / std::max(sizes[r], limit);
    total += (sizes[r] * inverse) * (sizes[r] * inverse);
    for (size_t j = 0; j < sums.size(); ++j)
      sums[j] += (rows[r][j] * inverse) * (rows[r][j] * inverse);
  }
  for (float& sum : sums) sum = total == 0 ? 1 : sum / total;
  return sums;
}

// Of the span at column `first`.
void estimate_span(const Format& format, std::span<const uint8_t* const> rows, int64_t first,
                   std::span<float> energies) {
  const auto count = static_cast<int>(energies.size());
  std::array<SpanValues, kSampledRows> weights{};
  std::array<float, kSampledRows> sizes{};
  for (size_t r = 0; r < rows.size(); ++r) {
    const auto own = std::span(weights[r]).first(count);
    const Terms terms = format.read_terms(rows[r], first, count);
    decode_terms(format.coding, terms, own);
    sizes[r] = std::max(largest_size(own), reach_of(format.coding, terms, count));
  }
  auto sorted = sizes;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(rows) / 2, std::greater());
  const float median = sorted[rows.size() / 2];
  // With a high limit, a few large rows can be the whole sample. A low one overstates the columns
  // beside one that sets its rows' sizes alone. Too much energy hides outliers, so the lower
  // counts.
  const SpanValues even = mean_squares(weights, sizes, median);
  const SpanValues by_size = mean_squares(weights, sizes, kMostRowSize * median);
  for (int j = 0; j < count; ++j) energies[j] = std::min(even[j], by_size[j]);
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
