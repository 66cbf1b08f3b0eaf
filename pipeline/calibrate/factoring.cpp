#include "pipeline/calibrate/factoring.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "pipeline/calibrate/cholesky.h"
#include "pipeline/evaluate/statistics.h"
#include "quants/coding.h"

namespace tileq {
namespace {

// Sorts groups of `size` within each group of `within`, from the largest total down.
void sort_groups(std::vector<int32_t>& order, std::span<const float> variances, int64_t size,
                 int64_t within) {
  for (int64_t first = 0; first < std::ssize(order); first += within) {
    const std::vector<int32_t> old(order.begin() + first, order.begin() + first + within);
    std::vector<std::pair<double, int64_t>> groups(within / size);
    for (int64_t j = 0; j < within; ++j)
      groups[j / size] = {groups[j / size].first - variances[old[j]], j / size * size};
    std::ranges::sort(groups);
    for (int64_t j = 0; j < within; ++j) order[first + j] = old[groups[j / size].second + j % size];
  }
}

}  // namespace

Feedback factor_covariance(std::span<const float> variances,
                           const std::function<float(int64_t i, int64_t j)>& covariance,
                           Damping damping) {
  const int64_t n = std::ssize(variances);
  if (!std::ranges::all_of(variances, [](float variance) { return std::isfinite(variance); })) {
    fail("its inputs are not finite");
  }
  // The median, since a few columns can outweigh all the others together.
  const float typical = positive_median(variances);
  const float floor = typical == 0 ? 1 : std::max(damping.floor * typical, 1e-30F);

  // The columns that matter most go first, when the most are left to make up for them.
  Feedback result{std::vector<int32_t>(n), std::vector<float>(n), {}};
  std::iota(result.order.begin(), result.order.end(), 0);
  sort_groups(result.order, variances, kSliceWeights, n);
  sort_groups(result.order, variances, 16, kSliceWeights);
  sort_groups(result.order, variances, 1, 16);

  float shrinkage = damping.shrinkage;
  std::vector<float> sizes(n);
  std::vector<float> factor(n * n);
  // Backwards, a Cholesky factor is the triangle that feedback needs.
  const auto column = [&](int64_t back) { return result.order[n - 1 - back]; };
  do {
    for (int64_t a = 0; a < n; ++a)
      sizes[a] = std::sqrt(variances[column(a)] * (1 + shrinkage) + floor);
    for (int64_t a = 0; a < n; ++a) {
      factor[a * n + a] = 1;
      for (int64_t b = a + 1; b < n; ++b)
        factor[a * n + b] = covariance(column(a), column(b)) / sizes[a] / sizes[b];
    }
    shrinkage *= 4;
    if (!std::isfinite(shrinkage)) fail("its inputs are not finite");
  } while (!cholesky(factor.data(), n));

  result.factor.resize(Feedback::factor_at(0, n));
  for (int64_t j = 0; j < n; ++j) {
    const int64_t a = n - 1 - j;
    const float pivot = factor[a * n + a] * sizes[a];
    result.costs[j] = pivot * pivot;
    for (int64_t k = 0; k < j; ++k) {
      result.factor[Feedback::factor_at(k, j)] =
          factor[a * n + n - 1 - k] * sizes[n - 1 - k] / pivot;
    }
  }
  return result;
}

}  // namespace tileq
