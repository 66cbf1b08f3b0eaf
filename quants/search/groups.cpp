#include "quants/search/groups.h"

#include <cmath>
#include <limits>

#include "base/half.h"

namespace tileq::search {
namespace {

// Smaller weights are taken as zero: no fp16 scale reaches them, and their sums would underflow.
constexpr float kNegligible = 1e-10F;

// The error changes character when the outermost weight moves about a third of a level.
constexpr float kCandidatesPerLevel = 3;

float ratio(float numerator, float denominator) {
  const float quotient = numerator / denominator;
  return denominator == 0 ? 0 : quotient;
}

// For values within the range of the stored integers. Unlike std::round, it vectorizes.
float nearest_integer(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

float clamp(float value, int low, int high) {
  return std::min(std::max(value, static_cast<float>(low)), static_cast<float>(high));
}

void keep_better(const Lanes& error, const Lanes& best_error, const Lanes& value, Lanes& best) {
#pragma omp simd
  for (int i = 0; i < kGroupLanes; ++i) {
    const float candidate = value[i];
    const float held = best[i];
    best[i] = error[i] < best_error[i] ? candidate : held;
  }
}

void keep_better(const FreeFit& trial, FreeFit& best) {
  for (const auto term : {&FreeFit::scale, &FreeFit::minimum, &FreeFit::error}) {
    keep_better(trial.error, best.error, trial.*term, best.*term);
  }
}

void keep_better(const IntegerFit& trial, IntegerFit& best) {
  for (const auto term : {&IntegerFit::scale_code, &IntegerFit::minimum, &IntegerFit::shifted,
                          &IntegerFit::square, &IntegerFit::cross, &IntegerFit::error}) {
    keep_better(trial.error, best.error, trial.*term, best.*term);
  }
}

}  // namespace

// Subnormal halves are coarse. Rounding one down would clip the weights, so it is rounded up. But a
// table has no level at zero, so weights far below its finest spacing are closer to a zero scale.
float Settings::storable(float scale) const {
  if (coding.scale_kind == ScaleKind::kFloatPerRow) return scale;
  const float size = std::min(std::fabs(scale), kMaxHalf);
  if (size < 0x1p-27F && !coding.table.empty() && !coding.has_integer_scales()) return 0;
  const float stored =
      size < 0x1p-14F ? std::ceil(size * 0x1p24F) * 0x1p-24F : to_float(to_half(size));
  return std::copysign(stored, scale);
}

void Groups::load(const Settings& settings, std::span<const float> x, std::span<const float> w) {
  settings_ = &settings;
  const int size = settings.coding.group_weights;
  const auto count = static_cast<int>(x.size()) / size;
  w_sum_ = wx_sum_ = smallest_ = largest_ = {};
  for (int j = 0; j < size; ++j) {
    Column& column = columns_[j];
    column = {};
    for (int i = 0; i < count; ++i) {
      column.x[i] = x[i * size + j];
      column.w[i] = w[i * size + j];
    }
#pragma omp simd
    for (int i = 0; i < kGroupLanes; ++i) {
      const float value = std::fabs(column.x[i]) < kNegligible ? 0 : column.x[i];
      column.x[i] = value;
      column.wx[i] = column.w[i] * value;
      w_sum_[i] += column.w[i];
      wx_sum_[i] += column.wx[i];
      smallest_[i] = value < smallest_[i] ? value : smallest_[i];
      largest_[i] = value > largest_[i] ? value : largest_[i];
    }
  }
}

// The moments of level + shift.
Moments Groups::measure(const Lanes& scale, const Lanes& minimum, float shift) const {
  Lanes inverse;
  Lanes bias;
#pragma omp simd
  for (int i = 0; i < kGroupLanes; ++i) {
    inverse[i] = ratio(1, scale[i]);
    bias[i] = minimum[i] * inverse[i] - shift;
  }
  const auto columns = std::span(columns_).first(settings_->coding.group_weights);
  Moments moments = settings_->kernels.measure(columns, settings_->rounding, inverse, bias);
  if (shift == 0) return moments;
#pragma omp simd
  for (int i = 0; i < kGroupLanes; ++i) {
    moments.qq[i] += shift * (2 * moments.q[i] + shift * w_sum_[i]);
    moments.xq[i] += shift * wx_sum_[i];
    moments.q[i] += shift * w_sum_[i];
  }
  return moments;
}

void Groups::fit_freely() {
  if (settings_->coding.has_minimums()) {
    free_ = {fit_scale_and_minimum(), FreeFit{}};
  } else {
    free_ = {fit_scale(settings_->rounding.lowest), fit_scale(settings_->rounding.highest)};
  }
}

// Puts the largest weight near `end_level`, rounds, and solves for the scale that suits those
// codes.
FreeFit Groups::fit_scale(float end_level) const {
  const Rounding& rounding = settings_->rounding;
  const float mean_gap =
      (rounding.highest - rounding.lowest) / static_cast<float>(settings_->coding.last_code());
  FreeFit best;
  for (int k = -settings_->free_reach; k <= settings_->free_reach; ++k) {
    const float target = end_level + static_cast<float>(k) * mean_gap / kCandidatesPerLevel;
    FreeFit trial;
#pragma omp simd
    for (int i = 0; i < kGroupLanes; ++i) {
      trial.scale[i] = (-smallest_[i] > largest_[i] ? smallest_[i] : largest_[i]) / target;
    }
    const Moments moments = measure(trial.scale, trial.minimum, 0);
#pragma omp simd
    for (int i = 0; i < kGroupLanes; ++i) {
      trial.scale[i] = ratio(moments.xq[i], moments.qq[i]);
      trial.error[i] = -trial.scale[i] * moments.xq[i];
    }
    keep_better(trial, best);
  }
  return best;
}

// The same with a line through the codes, whose minimum cannot be negative. Candidates stretch the
// group's range and hold either of its ends in place.
FreeFit Groups::fit_scale_and_minimum() const {
  const float top = settings_->rounding.highest;
  FreeFit best;
  for (int k = -settings_->free_reach; k <= settings_->free_reach; ++k) {
    const float stretch = static_cast<float>(k) / kCandidatesPerLevel;
    for (const float lowest_level : {0.0F, -stretch}) {
      FreeFit trial;
      for (int i = 0; i < kGroupLanes; ++i) {
        trial.scale[i] = (largest_[i] - smallest_[i]) / (top + stretch);
        trial.minimum[i] = lowest_level * trial.scale[i] - smallest_[i];
      }
      const Moments moments = measure(trial.scale, trial.minimum, 0);
      for (int i = 0; i < kGroupLanes; ++i) {
        const float mean_q = ratio(moments.q[i], w_sum_[i]);
        const float spread = moments.qq[i] - mean_q * moments.q[i];
        // With all codes alike the slope is rounding noise, and the guess stands.
        const float slope = spread > 1e-4F * moments.qq[i]
                                ? (moments.xq[i] - mean_q * wx_sum_[i]) / spread
                                : trial.scale[i];
        const float minimum = slope * mean_q - ratio(wx_sum_[i], w_sum_[i]);
        trial.scale[i] = minimum > 0 ? slope : ratio(moments.xq[i], moments.qq[i]);
        trial.minimum[i] = std::max(minimum, 0.0F);
        trial.error[i] = trial.minimum[i] * wx_sum_[i] - trial.scale[i] * moments.xq[i];
      }
      keep_better(trial, best);
    }
  }
  return best;
}

void Groups::try_integers(const Lanes& unit, const Lanes& minimum_unit, const GroupPulls* pulls,
                          IntegerFit trial, IntegerFit& best) const {
  const Coding& coding = settings_->coding;
  Lanes integer;
  Lanes scale;
  Lanes minimum;
#pragma omp simd
  for (int i = 0; i < kGroupLanes; ++i) {
    trial.scale_code[i] =
        clamp(trial.scale_code[i], coding.first_encoded_scale_code, coding.scales.count - 1);
    trial.minimum[i] = clamp(trial.minimum[i], 0, coding.largest_minimum);
    integer[i] = static_cast<float>(coding.scales.first) +
                 static_cast<float>(coding.scales.step) * trial.scale_code[i];
    scale[i] = unit[i] * integer[i];
    minimum[i] = minimum_unit[i] * trial.minimum[i];
  }
  for (int shifted = 0; shifted <= (coding.shift == 0 ? 0 : 1); ++shifted) {
    trial.shifted.fill(static_cast<float>(shifted));
    if (pulls != nullptr) {
      trial.error = round_in_turn(*pulls, scale, minimum, trial.shifted).cost;
      keep_better(trial, best);
      continue;
    }
    const Moments moments = measure(scale, minimum, static_cast<float>(shifted * coding.shift));
#pragma omp simd
    for (int i = 0; i < kGroupLanes; ++i) {
      trial.square[i] = integer[i] * integer[i] * moments.qq[i];
      trial.cross[i] = integer[i] * (moments.xq[i] + minimum[i] * moments.q[i]);
      trial.error[i] = unit[i] * (unit[i] * trial.square[i] - 2 * trial.cross[i]) +
                       minimum[i] * (minimum[i] * w_sum_[i] + 2 * wx_sum_[i]);
    }
    keep_better(trial, best);
  }
}

IntegerFit Groups::fit_integers(const Lanes& unit, const Lanes& minimum_unit,
                                const GroupPulls* pulls) const {
  const Coding& coding = settings_->coding;
  const int reach = pulls == nullptr ? settings_->integer_reach : settings_->feedback_reach;
  const int minimum_reach = coding.has_minimums() ? 1 : 0;
  IntegerFit best;
  best.error.fill(std::numeric_limits<float>::infinity());
  for (const FreeFit& free : free_fits()) {
    IntegerFit centre;
    for (int i = 0; i < kGroupLanes; ++i) {
      const float code = (ratio(free.scale[i], unit[i]) - static_cast<float>(coding.scales.first)) /
                         static_cast<float>(coding.scales.step);
      centre.scale_code[i] = nearest_integer(clamp(code, 0, coding.scales.count - 1));
      centre.minimum[i] = nearest_integer(
          clamp(ratio(free.minimum[i], minimum_unit[i]), 0, coding.largest_minimum));
    }
    for (int k = -reach; k <= reach; ++k) {
      for (int m = -minimum_reach; m <= minimum_reach; ++m) {
        IntegerFit trial = centre;
        for (int i = 0; i < kGroupLanes; ++i) {
          trial.scale_code[i] += static_cast<float>(k);
          trial.minimum[i] += static_cast<float>(m);
        }
        try_integers(unit, minimum_unit, pulls, trial, best);
      }
    }
  }
  return best;
}

FreeFit Groups::fit_halves(const GroupPulls& pulls) const {
  const Coding& coding = settings_->coding;
  // Each step moves the outermost levels by a sixth of the usual gap.
  const float step = 1 / (kCandidatesPerLevel * static_cast<float>(coding.last_code()));
  const int reach = 2 * settings_->feedback_reach;
  FreeFit best;
  best.error.fill(std::numeric_limits<float>::infinity());
  for (const FreeFit& free : free_fits()) {
    for (int k = -reach; k <= reach; ++k) {
      const float factor = 1 + static_cast<float>(k) * step;
      FreeFit trial;
      for (int i = 0; i < kGroupLanes; ++i) {
        trial.scale[i] = settings_->storable(free.scale[i] * factor);
        if (coding.has_minimums()) trial.minimum[i] = settings_->storable(free.minimum[i] * factor);
      }
      trial.error = round_in_turn(pulls, trial.scale, trial.minimum, {}).cost;
      keep_better(trial, best);
    }
  }
  return best;
}

Rounded Groups::round_in_turn(const GroupPulls& pulls, const Lanes& scale, const Lanes& minimum,
                              const Lanes& shifted) const {
  const Coding& coding = settings_->coding;
  Lanes offset;
  for (int i = 0; i < kGroupLanes; ++i) {
    offset[i] = scale[i] * shifted[i] * static_cast<float>(coding.shift) - minimum[i];
  }
  Rounded rounded;
  settings_->kernels.round_in_turn(std::span(columns_).first(coding.group_weights),
                                   settings_->rounding, pulls, scale, offset, rounded);
  return rounded;
}

}  // namespace tileq::search
