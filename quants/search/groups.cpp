#include "quants/search/groups.h"

#include <bit>
#include <cmath>

#include "base/half.h"
#include "base/simd/isa_table.h"
#include "quants/e4m3.h"

namespace tileq::search {
namespace {

Kernels kernels_for(Isa isa, int cells) {
  return dispatch(isa,
                  []<Isa kIsa>() { return &kernels_of<isa_named(row_of(kIsa).search)>; })(cells);
}

Lanes largest_sizes(const Settings& settings, const Groups& groups, float least) {
  Lanes sizes;
  sizes.fill(least);
  for (int j = 0; j < settings.coding.group_weights(); ++j) {
    for (int i = 0; i < kGroupLanes; ++i) sizes[i] = std::max(sizes[i], std::fabs(groups.x[j][i]));
  }
  return sizes;
}

// candidate(trial, lane) is a scale. Of equally good ones, the earliest stays.
template <class Candidate>
FreeFit best_of(const Settings& settings, const Groups& groups, const GroupFactor* factor,
                int trials, const Candidate& candidate) {
  FreeFit best;
  for (int trial = 0; trial < trials; ++trial) {
    Line line;
    for (int i = 0; i < kGroupLanes; ++i) line.scale[i] = candidate(trial, i);
    Rounded rounded;
    settings.kernels.round(settings, groups, factor, line, rounded);
    for (int i = 0; i < kGroupLanes; ++i) {
      if (trial > 0 && !(rounded.error[i] < best.error[i])) continue;
      best.scale[i] = line.scale[i];
      best.error[i] = rounded.error[i];
    }
  }
  return best;
}

// The first candidate puts the largest weight in the levels' highest octave, as the formats'
// standard does. That may clip it, so the next is twice as large. Smaller ones can pay where the
// largest weights are of little importance.
FreeFit fit_powers(const Settings& settings, const Groups& groups, const GroupFactor* factor) {
  static constexpr std::array kMultiples = {1.0F, 2.0F, 0.5F, 0.25F};
  constexpr float kLeastWeight = 0x1p-96F;  // Keeps every scale, and its inverse, a normal float.
  const auto octave =
      static_cast<float>(std::bit_floor(static_cast<unsigned>(settings.largest_level)));
  Lanes first = largest_sizes(settings, groups, kLeastWeight);
  for (float& each : first)
    each = std::bit_cast<float>(std::bit_cast<uint32_t>(each) & 0x7F800000) / octave;
  return best_of(settings, groups, factor, settings.power_trials,
                 [&](int trial, int lane) { return first[lane] * kMultiples[trial]; });
}

// The candidates lie around the scale that gives the largest weight the highest level. More lie
// above it, since the levels are closer together lower down.
FreeFit fit_e4m3(const Settings& settings, const Groups& groups, const GroupFactor* factor) {
  const Lanes sizes = largest_sizes(settings, groups, 0);
  const float highest = E4m3Scales::kUnit * static_cast<float>(settings.largest_level);
  std::array<int, kGroupLanes> first{};
  for (int i = 0; i < kGroupLanes; ++i)
    first[i] = e4m3_of_size(sizes[i] / highest) - settings.e4m3_reach;
  return best_of(settings, groups, factor, 3 * settings.e4m3_reach + 1, [&](int trial, int lane) {
    return kE4m3[std::clamp(first[lane] + trial, 0, kLastE4m3)] * E4m3Scales::kUnit;
  });
}

}  // namespace

Settings::Settings(const Format& format, int effort, Isa isa)
    : coding(format.coding),
      scales(coding.integer_scales()),
      first_scale_code(format.encoder_limits.first_scale_code),
      last_code(std::min(format.encoder_limits.last_code, coding.last_code())),
      zero_code(coding.zero_code()),
      largest_level(coding.largest_level()),
      shift(coding.shift()),
      largest_minimum(coding.get<IntegerMinimums>().largest),
      rounding(coding, format.encoder_limits.first_code, last_code),
      kernels(kernels_for(isa, rounding.cells)) {
  // The error changes character when the outermost weight moves about a third of a gap.
  step = (rounding.highest - rounding.lowest) /
         static_cast<float>(std::max(coding.last_code(), 1)) / static_cast<float>(effort + 3);
  const int reach = 2 * effort + 2;
  // Each reach is for about as many candidates, but 8-bit scales repay more.
  if (!coding.has_integer_scales()) {
    free_reach = 2 * reach;
  } else if (coding.has_minimums()) {
    free_reach = reach;
    integer_reach = reach / 2;
  } else {
    integer_reach = shift == 0 ? 2 * reach : scales.count > 128 ? 3 * reach / 2 : reach;
  }
  integer_reach = std::min(integer_reach, scales.count / 2);
  feedback_reach = std::max(integer_reach, reach);
  block_scale_trials = std::array{1, 1, 3, 5}[effort];
  power_trials = std::array{1, 3, 4, 4}[effort];
  e4m3_reach = std::array{1, 3, 5, 8}[effort];
  size_bins = kMostSizeBins >> (3 - effort);
  const double wanted = std::array{0.6, 1.4, 2.5, 5.0}[effort] * std::sqrt(scales.count);
  codeword_trials = std::min(static_cast<int>(std::lround(wanted)), scales.count);
}

// Subnormal halves are coarse. Rounding one down would clip the weights, so it is rounded up. But a
// table has no level at zero, so weights far below its finest spacing are closer to a zero scale.
float Settings::storable(float scale) const {
  if (coding.has<RowScales>() && coding.get<RowScales>().type == Element::kFloat32) return scale;
  const float size = std::min(std::fabs(scale), kMaxHalf);
  if (size < 0x1p-27F && coding.has_table() && !coding.has_integer_scales()) return 0;
  const float stored =
      size < 0x1p-14F ? std::ceil(size * 0x1p24F) * 0x1p-24F : to_float(to_half(size));
  return std::copysign(stored, scale);
}

FreeFit fit_byte_scales(const Settings& settings, const Groups& groups, const GroupFactor* factor) {
  return settings.coding.has<PowerScales>() ? fit_powers(settings, groups, factor)
                                            : fit_e4m3(settings, groups, factor);
}

}  // namespace tileq::search
