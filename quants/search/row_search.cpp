#include "quants/search/row_search.h"

#include <cmath>
#include <limits>

#include "base/arithmetic.h"
#include "base/half.h"
#include "quants/search/shared_scale.h"

namespace tileq::search {
namespace {

// Each as a fraction of the largest among its `count`. A group whose errors would then underflow is
// raised as a whole.
std::vector<float> relative_within(std::span<const float> importance, size_t count,
                                   size_t group_weights) {
  constexpr float kLeastFraction = 1e-12F;
  std::vector<float> relative;
  for (size_t first = 0; first < importance.size(); first += count) {
    const float largest = std::ranges::max(importance.subspan(first, count));
    for (size_t j = first; j < first + count; j += group_weights) {
      const auto group = importance.subspan(j, group_weights);
      const float whole = std::min(largest, std::ranges::max(group) / kLeastFraction);
      for (const float each : group) relative.push_back(each / whole);
    }
  }
  return relative;
}

}  // namespace

RowSearch::RowSearch(const Settings& settings, std::span<const float> importance)
    : settings_(settings),
      coding_(settings.coding),
      row_groups_(importance.size() / coding_.group_weights()),
      span_groups_(kSpanWeights / coding_.group_weights()),
      block_groups_(coding_.has<RowScales>() ? row_groups_ : span_groups_),
      groups_(ceil_div(static_cast<int64_t>(row_groups_), kGroupLanes)),
      block_scales_(groups_.size()),
      block_minimums_(groups_.size()),
      fits_(groups_.size()),
      terms_(ceil_div(std::ssize(importance), kSpanWeights)) {
  // Only groups under a common scale are weighed against each other.
  const size_t together =
      coding_.has_integer_scales()
          ? block_groups_ * coding_.group_weights()
          : std::max(coding_.get<FloatScales>().weights, coding_.group_weights());
  importance_ = relative_within(importance, together, coding_.group_weights());
  for (size_t b = 0; b < groups_.size(); ++b) {
    settings.kernels.deal(part_of(importance_, b), coding_.group_weights(), groups_[b].w);
  }
}

int RowSearch::groups_in(size_t batch) const {
  return static_cast<int>(std::min<size_t>(kGroupLanes, row_groups_ - batch * kGroupLanes));
}

std::span<const float> RowSearch::part_of(std::span<const float> row, size_t batch) const {
  return row.subspan(batch * kGroupLanes * coding_.group_weights(),
                     groups_in(batch) * coding_.group_weights());
}

std::span<const Terms> RowSearch::fit(std::span<const float> row) {
  load(row);
  if (coding_.has_integer_scales()) {
    best_errors_.assign(row_groups_ / block_groups_, std::numeric_limits<double>::infinity());
    // Block scales spread over the distance that moves the largest group's scale by about two
    // integers.
    for (int trial = 0; trial < settings_.block_scale_trials; ++trial) {
      const float stride =
          2.0F * static_cast<float>(settings_.scales.step) /
          static_cast<float>(settings_.scales.last() * settings_.block_scale_trials);
      const int distance = trial % 2 == 0 ? -trial / 2 : (trial + 1) / 2;
      try_block_scales(1 + static_cast<float>(distance) * stride);
    }
  } else if (has_byte_scales(coding_)) {
    choose_byte_scales();
  } else if (coding_.has<FloatScales>()) {
    choose_shared_scales(row);
  } else {
    choose_float_scales();
  }
  choose_codes();
  return terms_;
}

void RowSearch::load(std::span<const float> row) {
  const Kernels& kernels = settings_.kernels;
  for (size_t b = 0; b < groups_.size(); ++b) {
    kernels.deal(part_of(row, b), coding_.group_weights(), groups_[b].x);
    if (needs_free_fits(coding_)) kernels.fit_freely(settings_, groups_[b]);
  }
}

void RowSearch::choose_float_scales() {
  for (size_t g = 0; g < row_groups_; ++g) {
    const auto lane = static_cast<int>(g % kGroupLanes);
    const FreeFit& free = groups_[g / kGroupLanes].best_free_fit(lane);
    Terms& terms = terms_of(g);
    terms.float_scales[place_of(g)] = settings_.storable(free.scale[lane]);
    terms.float_minimums[place_of(g)] = settings_.storable(free.minimum[lane]);
  }
}

void RowSearch::choose_shared_scales(std::span<const float> row) {
  const size_t size = coding_.get<FloatScales>().weights;
  for (size_t first = 0; first < row.size(); first += size) {
    const float scale = fit_shared_scale(settings_, row.subspan(first, size),
                                         std::span(importance_).subspan(first, size));
    const size_t group = first / kSliceWeights;
    std::fill_n(&terms_of(group).float_scales[place_of(group)], size / kSliceWeights, scale);
  }
}

void RowSearch::choose_byte_scales() {
  for (size_t b = 0; b < groups_.size(); ++b) {
    const FreeFit fit = fit_byte_scales(settings_, groups_[b], nullptr);
    for (int lane = 0; lane < groups_in(b); ++lane)
      terms_of(b * kGroupLanes + lane).float_scales[place_of(lane)] = fit.scale[lane];
  }
}

// Gives the largest group the integer scale of largest size, times `factor`, and searches under it.
void RowSearch::try_block_scales(float factor) {
  const int lowest = settings_.scales.value(settings_.first_scale_code);
  const int end_integer = -lowest > settings_.scales.last() ? lowest : settings_.scales.last();
  for (size_t first = 0; first < row_groups_; first += block_groups_) {
    float scale = 0;
    float minimum = 0;
    for (size_t g = first; g < first + block_groups_; ++g) {
      // Without branches, which would be mispredicted.
      const auto& [one, other] = groups_[g / kGroupLanes].free;
      const size_t lane = g % kGroupLanes;
      const float own = std::array{one.scale[lane],
                                   other.scale[lane]}[other.error[lane] < one.error[lane] ? 1 : 0];
      scale = std::array{scale, own}[std::fabs(own) > std::fabs(scale) ? 1 : 0];
      minimum = std::max(minimum, one.minimum[lane]);
    }
    const float block_scale = settings_.storable(factor * scale / static_cast<float>(end_integer));
    const float block_minimum =
        settings_.storable(minimum / static_cast<float>(std::max(settings_.largest_minimum, 1)));
    for (size_t g = first; g < first + block_groups_; ++g) {
      block_scales_[g / kGroupLanes][g % kGroupLanes] = block_scale;
      block_minimums_[g / kGroupLanes][g % kGroupLanes] = block_minimum;
    }
  }
  for (size_t b = 0; b < groups_.size(); ++b) {
    settings_.kernels.fit_integers(settings_, groups_[b], nullptr, block_scales_[b],
                                   block_minimums_[b], fits_[b]);
  }
  for (size_t first = 0; first < row_groups_; first += block_groups_) {
    keep_if_better(first, first + block_groups_);
  }
}

// Solves for the block scale that best suits the integers found, and compares with the earlier
// trials.
void RowSearch::keep_if_better(size_t first_group, size_t end_group) {
  double square = 0;
  double slope = 0;
  double error = 0;
  for (size_t g = first_group; g < end_group; ++g) {
    const IntegerFit& fit = fits_[g / kGroupLanes];
    square += fit.square[g % kGroupLanes];
    slope += fit.slope[g % kGroupLanes];
    error += fit.error[g % kGroupLanes];
  }
  float block_scale = block_scales_[first_group / kGroupLanes][first_group % kGroupLanes];
  float refitted = square > 0 && block_scale != 0 ? static_cast<float>(block_scale + slope / square)
                                                  : block_scale;
  if (coding_.has<RowScales>()) {
    // One very important weight would drag a row's scale away from all the other blocks.
    const float reach = std::fabs(block_scale) / static_cast<float>(2 * settings_.scales.last());
    refitted = std::clamp(refitted, block_scale - reach, block_scale + reach);
  }
  if (coding_.has<SpanScales>() || coding_.get<RowScales>().type == Element::kFloat16)
    refitted = to_float(to_half(std::clamp(refitted, -kMaxHalf, kMaxHalf)));
  const double move = double{refitted} - block_scale;
  const double change = move * (move * square - 2 * slope);
  if (change < 0) {
    block_scale = refitted;
    error += change;
  }
  double& best_error = best_errors_[first_group / block_groups_];
  if (error >= best_error) return;
  best_error = error;

  for (size_t g = first_group; g < end_group; ++g) {
    const auto lane = static_cast<int>(g % kGroupLanes);
    Terms& terms = terms_of(g);
    terms.scale = block_scale;
    terms.minimum_scale = block_minimums_[g / kGroupLanes][lane];
    fits_[g / kGroupLanes].store(lane, place_of(g), terms);
  }
}

void RowSearch::choose_codes() {
  const int size = coding_.group_weights();
  for (size_t b = 0; b < groups_.size(); ++b) {
    const size_t first = b * kGroupLanes;
    const int count = groups_in(b);
    Line line;
    for (int lane = 0; lane < count; ++lane)
      line.set(lane, coding_, terms_of(first + lane), place_of(lane));
    Rounded rounded;
    settings_.kernels.round(settings_, groups_[b], nullptr, line, rounded);
    ErrorSums sums;
    for (int lane = 0; lane < count; ++lane) {
      rounded.copy_codes(lane, size, &terms_of(first + lane).codes[place_of(lane) * size]);
      sums += {rounded.plain_error[lane], rounded.squares[lane]};
    }
    sums_ += sums;
  }
}

}  // namespace tileq::search
