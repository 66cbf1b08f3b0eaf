#include "pipeline/calibrate/covariance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "base/parallel.h"
#include "pipeline/calibrate/cholesky.h"

namespace tileq {
namespace {

constexpr int64_t kStrip = 64;
constexpr int64_t kSlice = 128;  // Tokens. A strip of them fits the first-level cache.

// Sorts groups of `size` within each group of `within`, from the largest total down.
void sort_groups(std::vector<int32_t>& order, const std::vector<float>& variances, int64_t size,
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

Covariance::Covariance(int64_t width)
    : width_(width), sums_(checked_product(round_up(width, kStrip) * width, sizeof(float))) {}

void Covariance::add(std::span<const float> rows, int threads) {
  const int64_t tokens = std::ssize(rows) / width_;
  const int64_t strips = ceil_div(width_, kStrip);
  const int64_t slices = ceil_div(tokens, kSlice);
  // Both are [slice][strip], of [token][column] and of [column][token].
  const Buffer by_token(slices * strips * kSlice * kStrip * int64_t{sizeof(float)});
  const Buffer by_column(by_token.size());
  const auto tile = [&](const Buffer& tiles, int64_t slice, int64_t strip) {
    return tiles.data<float>() + (slice * strips + strip) * kSlice * kStrip;
  };
  parallel_for(threads, slices * strips, [&](int64_t item) {
    const int64_t slice = item / strips;
    const int64_t strip = item % strips;
    for (int64_t t = 0; t < std::min(kSlice, tokens - slice * kSlice); ++t) {
      for (int64_t j = 0; j < std::min(kStrip, width_ - strip * kStrip); ++j) {
        const float x = rows[(slice * kSlice + t) * width_ + strip * kStrip + j];
        tile(by_token, slice, strip)[t * kStrip + j] = x;
        tile(by_column, slice, strip)[j * kSlice + t] = x;
      }
    }
  });
  const cpu::FloatKernels kernels = cpu::kernels_for(default_isa()).floats;
  parallel_for(threads, strips, [&](int64_t strip) {
    for (int64_t slice = 0; slice < slices; ++slice) {
      kernels.multiply_f32({.w = tile(by_token, slice, strip),
                            .w_stride = kStrip,
                            .x = tile(by_column, slice, strip),
                            .x_stride = kSlice,
                            .out = sums_.data<float>() + strip * (width_ + kStrip) * kStrip,
                            .out_stride = kStrip,
                            .tokens = width_ - strip * kStrip,
                            .width = kStrip,
                            .depth = std::min(kSlice, round_up(tokens - slice * kSlice, 16))});
    }
  });
  tokens_ += tokens;
}

float Covariance::at(int64_t i, int64_t j) const {
  if (i < j) std::swap(i, j);
  return sums_.data<float>()[(j / kStrip * width_ + i) * kStrip + j % kStrip];
}

Feedback Covariance::feedback(float damping) const {
  const int64_t n = width_;
  std::vector<float> variances(n);
  for (int64_t j = 0; j < n; ++j) variances[j] = at(j, j);
  if (!std::ranges::all_of(variances, [](float variance) { return std::isfinite(variance); })) {
    fail("its inputs are not finite");
  }
  std::vector<float> live = variances;
  std::erase(live, 0.0F);
  std::ranges::sort(live);
  // The median, since a few columns can outweigh all the others together.
  const float floor = live.empty() ? 1 : std::max(damping * live[live.size() / 2], 1e-30F);

  // The columns that matter most go first, when the most are left to make up for them.
  Feedback result{std::vector<int32_t>(n), std::vector<float>(n), {}};
  std::iota(result.order.begin(), result.order.end(), 0);
  sort_groups(result.order, variances, kSliceWeights, n);
  sort_groups(result.order, variances, 16, kSliceWeights);
  sort_groups(result.order, variances, 1, 16);

  // Correlations that were seen in few tokens are partly chance, so they are shrunk.
  float shrinkage = 0.01F + 2 * static_cast<float>(n) / static_cast<float>(tokens_);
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
        factor[a * n + b] = at(column(a), column(b)) / sizes[a] / sizes[b];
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
