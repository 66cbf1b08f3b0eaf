#include "quants/search/codewords/slice_feedback.h"

#include <algorithm>
#include <limits>

namespace tileq::search {
namespace {

using Square = std::array<std::array<double, kSliceWeights>, kSliceWeights>;

// One step of Gauss-Jordan elimination, within the first `size` rows.
void eliminate(Square& m, int pivot, int size) {
  const double inverse = m[pivot][pivot] > 0 ? 1 / m[pivot][pivot] : 0;
  for (double& each : m[pivot]) each *= inverse;
  for (int a = 0; a < size; ++a) {
    const double multiple = a == pivot ? 0 : m[a][pivot];
    for (int b = 0; b < size; ++b) m[a][b] -= multiple * m[pivot][b];
  }
}

}  // namespace

SliceFeedback::SliceFeedback(const Feedback& feedback, std::span<const float> column_importance,
                             int64_t first, std::span<const int> columns) {
  for (int k = 0; k < kSliceWeights; ++k)
    places[std::ranges::find(columns, feedback.order[first + k] % kSliceWeights) -
           columns.begin()] = k;

  // The slice's errors e cost e' M e, where M = U D U' over its own columns.
  Square m{};
  for (int j = 0; j < kSliceWeights; ++j) {
    std::array<double, kSliceWeights> u{};
    for (int a = 0; a < kSliceWeights; ++a) {
      if (places[a] < j) u[a] = feedback.factor[Feedback::factor_at(first + places[a], first + j)];
      if (places[a] == j) u[a] = 1;
    }
    for (int a = 0; a < kSliceWeights; ++a) {
      const double scaled = u[a] * column_importance[feedback.order[first + j]];
      for (int b = 0; b < kSliceWeights; ++b) m[a][b] += scaled * u[b];
    }
  }
  // Eliminating the last octet leaves what the others' errors cost once it has made up for them.
  std::array<double, kSliceWeights> costs{};
  for (int end = kSliceWeights; end > 0; end -= kOctetWeights) {
    for (int j = end - kOctetWeights; j < end; ++j) costs[j] = m[j][j];
    for (int j = end - kOctetWeights; j < end; ++j) eliminate(m, j, end);
  }
  const double largest = std::ranges::max(costs);
  for (int j = 0; j < kSliceWeights; ++j) {
    importance[j] = std::max(static_cast<float>(costs[j] / largest), 1e-12F);
    for (int k = 0; k < j / kOctetWeights * kOctetWeights; ++k)
      moves[j][k] = static_cast<float>(m[j][k]);
  }
}

}  // namespace tileq::search
