#include "quants/search/shared_scale.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"

namespace tileq::search {
namespace {

// Over some weights x of importance w: the sums of w and of w |x|.
struct Sums {
  double w;
  double x;
};

// For the positive weights and for the negative, by their sizes in bins.
using Histogram = std::array<std::array<Sums, 2>, Settings::kMostSizeBins + 1>;

// Entry i covers the sizes from bin i up.
void sum_tails(std::span<const float> weights, std::span<const float> importance, float largest,
               int bins, Histogram& tails) {
  std::fill_n(tails.begin(), bins + 1, Histogram::value_type{});
  const float to_bin = static_cast<float>(bins) / largest;
  for (size_t j = 0; j < weights.size(); ++j) {
    const float size = std::fabs(weights[j]);
    Sums& sums = tails[static_cast<size_t>(size * to_bin)][weights[j] < 0 ? 1 : 0];
    sums = {sums.w + importance[j], sums.x + double{importance[j]} * size};
  }
  for (int i = bins - 1; i >= 0; --i) {
    for (const int side : {0, 1}) {
      tails[i][side].w += tails[i + 1][side].w;
      tails[i][side].x += tails[i + 1][side].x;
    }
  }
}

}  // namespace

// A weight reaches level n in size at 2n - 1 times the size at which it reaches level 1. So that
// one threshold fixes all the codes, and the tails give the sums for their least squares.
float fit_shared_scale(const Settings& settings, std::span<const float> weights,
                       std::span<const float> importance) {
  float largest = 0;
  for (const float weight : weights) largest = std::max(largest, std::fabs(weight));
  if (largest < 0x1p-26F) return 0;  // No fp16 is nearer.
  const bool has_zero = settings.coding.level_step() == 1;
  const int bins = has_zero ? settings.size_bins : 0;
  Histogram tails;
  sum_tails(weights, importance, largest, bins, tails);

  const std::array reach = {settings.coding.level(settings.last_code), -settings.coding.level(0)};
  double best_gain = 0;
  double best_scale = 0;
  // A negative scale gives the negative weights the longer side of the levels.
  for (int flip = 0; flip < (reach[0] == reach[1] ? 1 : 2); ++flip) {
    for (int threshold = has_zero ? 1 : 0; threshold <= bins; ++threshold) {
      double xq = 0;
      double qq = 0;
      for (const int side : {0, 1}) {
        for (int odd = 1; odd < 2 * reach[side ^ flip] && odd * threshold <= bins; odd += 2) {
          const int first_bin = odd * threshold;
          xq += tails[first_bin][side].x;
          qq += tails[first_bin][side].w * odd;
        }
      }
      if (xq * xq <= best_gain * qq) continue;
      best_gain = xq * xq / qq;
      best_scale = (flip == 0 ? xq : -xq) / qq;
    }
  }
  return to_float(to_half(std::clamp(static_cast<float>(best_scale), -kMaxHalf, kMaxHalf)));
}

}  // namespace tileq::search
