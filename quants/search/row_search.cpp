#include "quants/search/row_search.h"

#include <cmath>
#include <limits>

#include "base/arithmetic.h"

namespace tileq::search {

RowSearch::RowSearch(const Settings& settings, std::span<const float> importance)
    : settings_(settings),
      coding_(settings.coding),
      importance_(importance),
      row_groups_(std::ssize(importance) / coding_.group_weights),
      span_groups_(kSpanWeights / coding_.group_weights),
      unit_groups_(coding_.scale_kind == ScaleKind::kFloatPerRow ? row_groups_ : span_groups_),
      w_(importance.size()),
      groups_(ceil_div(row_groups_, kGroupLanes)),
      units_(groups_.size()),
      minimum_units_(groups_.size()),
      fits_(groups_.size()),
      terms_(ceil_div(row_groups_, span_groups_)) {}

std::span<const Terms> RowSearch::fit(std::span<const float> row) {
  load(row);
  if (coding_.has_integer_scales()) {
    best_errors_.assign(row_groups_ / unit_groups_, std::numeric_limits<double>::infinity());
    // Units spread over the distance that moves the largest group's scale by about two integers.
    for (int trial = 0; trial < settings_.unit_trials; ++trial) {
      const float stride = 2.0F * static_cast<float>(coding_.scales.step) /
                           static_cast<float>(coding_.scales.last() * settings_.unit_trials);
      const int distance = trial % 2 == 0 ? -trial / 2 : (trial + 1) / 2;
      try_units(1 + static_cast<float>(distance) * stride);
    }
  } else {
    choose_float_scales();
  }
  choose_codes(row);
  return terms_;
}

// Large weights get more say than their columns' importance alone would give them.
void RowSearch::load(std::span<const float> row) {
  for (int64_t first = 0; first < std::ssize(row); first += kSpanWeights) {
    const int count = span_weights(std::ssize(row), first);
    Lanes squares{};
    for (int j = 0; j < count; j += kGroupLanes) {
      for (int i = 0; i < kGroupLanes; ++i) squares[i] += row[first + j + i] * row[first + j + i];
    }
    float floor = 0;
    for (const float sum : squares) floor += 2 * sum / static_cast<float>(count);
    for (int64_t j = first; j < first + count; ++j) {
      w_[j] = importance_[j] * std::sqrt(floor + row[j] * row[j]);
    }
  }
  const size_t batch = static_cast<size_t>(kGroupLanes) * coding_.group_weights;
  for (size_t b = 0; b < groups_.size(); ++b) {
    const size_t count = std::min(batch, row.size() - b * batch);
    groups_[b].load(settings_, row.subspan(b * batch, count),
                    std::span(w_).subspan(b * batch, count));
    groups_[b].fit_freely();
  }
}

void RowSearch::choose_float_scales() {
  for (int64_t g = 0; g < row_groups_; ++g) {
    const auto lane = static_cast<int>(g % kGroupLanes);
    const FreeFit& free = groups_[g / kGroupLanes].best_free_fit(lane);
    Terms& terms = terms_[g / span_groups_];
    terms.float_scales[g % span_groups_] = settings_.storable(free.scale[lane]);
    terms.float_minimums[g % span_groups_] = settings_.storable(free.minimum[lane]);
  }
}

// Gives the largest group the integer scale of largest size, times `factor`, and searches under it.
void RowSearch::try_units(float factor) {
  const int lowest = coding_.scales.value(coding_.first_encoded_scale_code);
  const int end_integer = -lowest > coding_.scales.last() ? lowest : coding_.scales.last();
  for (int64_t first = 0; first < row_groups_; first += unit_groups_) {
    float scale = 0;
    float minimum = 0;
    for (int64_t g = first; g < first + unit_groups_; ++g) {
      const auto lane = static_cast<int>(g % kGroupLanes);
      const FreeFit& free = groups_[g / kGroupLanes].best_free_fit(lane);
      if (std::fabs(free.scale[lane]) > std::fabs(scale)) scale = free.scale[lane];
      minimum = std::max(minimum, free.minimum[lane]);
    }
    const float unit = settings_.storable(factor * scale / static_cast<float>(end_integer));
    const float minimum_unit =
        settings_.storable(minimum / static_cast<float>(std::max(coding_.largest_minimum, 1)));
    for (int64_t g = first; g < first + unit_groups_; ++g) {
      units_[g / kGroupLanes][g % kGroupLanes] = unit;
      minimum_units_[g / kGroupLanes][g % kGroupLanes] = minimum_unit;
    }
  }
  for (size_t b = 0; b < groups_.size(); ++b) {
    fits_[b] = groups_[b].fit_integers(units_[b], minimum_units_[b]);
  }
  for (int64_t first = 0; first < row_groups_; first += unit_groups_) {
    keep_if_better(first, first + unit_groups_);
  }
}

// Solves for the unit that best suits the integers found, and compares with the earlier trials.
void RowSearch::keep_if_better(int64_t first_group, int64_t end_group) {
  double square = 0;
  double cross = 0;
  double error = 0;
  for (int64_t g = first_group; g < end_group; ++g) {
    const IntegerFit& fit = fits_[g / kGroupLanes];
    square += fit.square[g % kGroupLanes];
    cross += fit.cross[g % kGroupLanes];
    error += fit.error[g % kGroupLanes];
  }
  float unit = units_[first_group / kGroupLanes][first_group % kGroupLanes];
  const float refitted = square > 0 ? settings_.storable(static_cast<float>(cross / square)) : unit;
  const double change =
      (double{refitted} - unit) * ((double{refitted} + unit) * square - 2 * cross);
  if (change < 0) {
    unit = refitted;
    error += change;
  }
  double& best_error = best_errors_[first_group / unit_groups_];
  if (error >= best_error) return;
  best_error = error;

  for (int64_t g = first_group; g < end_group; ++g) {
    const auto lane = static_cast<int>(g % kGroupLanes);
    Terms& terms = terms_[g / span_groups_];
    terms.scale = unit;
    terms.minimum_scale = minimum_units_[g / kGroupLanes][lane];
    fits_[g / kGroupLanes].store(lane, static_cast<int>(g % span_groups_), terms);
  }
}

void RowSearch::choose_codes(std::span<const float> row) {
  const int size = coding_.group_weights;
  for (int64_t g = 0; g < row_groups_; ++g) {
    Terms& terms = terms_[g / span_groups_];
    const auto group = static_cast<int>(g % span_groups_);
    const float scale = terms.scale * coding_.group_scale(terms, group);
    const float inverse = scale == 0 ? 0 : 1 / scale;
    const float bias = coding_.minimum(terms, group) * inverse -
                       static_cast<float>(coding_.shift * terms.shifted[group]);
    for (int j = 0; j < size; ++j) {
      terms.codes[group * size + j] = settings_.rounding.code(row[g * size + j] * inverse + bias);
    }
  }
}

}  // namespace tileq::search
