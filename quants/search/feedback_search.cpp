#include "quants/search/feedback_search.h"

#include <algorithm>
#include <limits>

#include "base/arithmetic.h"

namespace tileq::search {

Columns find_moves(const Kernels& kernels, const Feedback& feedback, std::span<const Lanes> errors,
                   int count) {
  const int64_t first = std::ssize(errors);
  Columns moves;
  for (int j = 0; j < count; j += Feedback::kPanelColumns)
    kernels.feed_back(errors, &feedback.factor[Feedback::factor_at(0, first + j)], &moves[j]);
  for (int j = 0; j < count; ++j) {
    Lanes move = moves[j];
    for (int k = 0; k < j; ++k) {
      const float coefficient = feedback.factor[Feedback::factor_at(first + k, first + j)];
      for (int i = 0; i < kGroupLanes; ++i) move[i] -= moves[k][i] * coefficient;
    }
    moves[j] = move;
  }
  return moves;
}

FeedbackSearch::FeedbackSearch(const Settings& settings, const Feedback& feedback,
                               std::span<const float> importance)
    : settings_(settings),
      coding_(settings.coding),
      feedback_(feedback),
      columns_(std::ssize(importance)),
      spans_(ceil_div(columns_, kSpanWeights)),
      plain_(settings, importance),
      errors_(columns_) {}

std::span<const Terms> FeedbackSearch::fit(std::span<const float> rows) {
  const int64_t count = std::ssize(rows) / columns_;
  terms_.resize(count * spans_);
  const bool shares_scales = coding_.has_integer_scales() || coding_.has<FloatScales>();
  for (int64_t r = 0; r < count && shares_scales; ++r) {
    std::ranges::copy(plain_.fit(rows.subspan(r * columns_, columns_)), &terms_[r * spans_]);
  }
  for (int64_t first = 0; first < columns_; first += coding_.group_weights()) {
    load_group(rows, first);
    fit_group(rows, first);
  }
  return terms_;
}

// Loads the values that would make up for all earlier errors, if they needed no rounding.
void FeedbackSearch::load_group(std::span<const float> rows, int64_t first) {
  const int size = coding_.group_weights();
  const float largest_cost = std::ranges::max(std::span(feedback_.costs).subspan(first, size));
  const Columns moves =
      find_moves(settings_.kernels, feedback_, std::span(errors_).first(first), size);
  for (int j = 0; j < size; ++j) {
    for (int k = 0; k < j; ++k)
      factor_[j][k] = feedback_.factor[Feedback::factor_at(first + k, first + j)];
    groups_.x[j] = {};
    for (int64_t r = 0; r < std::ssize(rows) / columns_; ++r) {
      groups_.x[j][r] = rows[r * columns_ + feedback_.order[first + j]] + moves[j][r];
    }
    groups_.w[j].fill(feedback_.costs[first + j] / largest_cost);
  }
  if (needs_free_fits(coding_)) settings_.kernels.fit_freely(settings_, groups_);
}

// Tries fp16 scales around the free fits, at half the usual distance.
FreeFit FeedbackSearch::fit_halves() const {
  const float step = settings_.step / static_cast<float>(2 * settings_.largest_level);
  const int reach = 2 * settings_.feedback_reach;
  FreeFit best;
  best.error.fill(std::numeric_limits<float>::infinity());
  for (const FreeFit& free : std::span(groups_.free).first(coding_.has_minimums() ? 1 : 2)) {
    for (int k = -reach; k <= reach; ++k) {
      const float factor = 1 + static_cast<float>(k) * step;
      Line line;
      for (int i = 0; i < kGroupLanes; ++i) {
        line.scale[i] = settings_.storable(free.scale[i] * factor);
        if (coding_.has_minimums()) line.offset[i] = -settings_.storable(free.minimum[i] * factor);
      }
      Rounded rounded;
      settings_.kernels.round(settings_, groups_, &factor_, line, rounded);
      for (int i = 0; i < kGroupLanes; ++i) {
        if (!(rounded.error[i] < best.error[i])) continue;
        best.scale[i] = line.scale[i];
        best.minimum[i] = -line.offset[i];
        best.error[i] = rounded.error[i];
      }
    }
  }
  return best;
}

void FeedbackSearch::fit_group(std::span<const float> rows, int64_t first) {
  const int64_t count = std::ssize(rows) / columns_;
  const int group = feedback_.order[first] % kSpanWeights / coding_.group_weights();
  const auto terms_of = [&](int64_t r) -> Terms& {
    return terms_[r * spans_ + feedback_.order[first] / kSpanWeights];
  };
  if (coding_.has_integer_scales()) {
    Lanes block_scale{};
    Lanes block_minimum{};
    for (int64_t r = 0; r < count; ++r) {
      block_scale[r] = terms_of(r).scale;
      block_minimum[r] = terms_of(r).minimum_scale;
    }
    IntegerFit fit;
    settings_.kernels.fit_integers(settings_, groups_, &factor_, block_scale, block_minimum, fit);
    for (int r = 0; r < count; ++r) fit.store(r, group, terms_of(r));
  } else if (!coding_.has<FloatScales>()) {
    const FreeFit fit =
        has_byte_scales(coding_) ? fit_byte_scales(settings_, groups_, &factor_) : fit_halves();
    for (int64_t r = 0; r < count; ++r) {
      terms_of(r).float_scales[group] = fit.scale[r];
      terms_of(r).float_minimums[group] = fit.minimum[r];
    }
  }

  Line line;
  for (int r = 0; r < count; ++r) line.set(r, coding_, terms_of(r), group);
  Rounded rounded;
  settings_.kernels.round(settings_, groups_, &factor_, line, rounded);
  for (int64_t r = 0; r < count; ++r) {
    Terms& terms = terms_of(r);
    std::array<uint8_t, kMaxGroupWeights> codes;
    rounded.copy_codes(static_cast<int>(r), coding_.group_weights(), codes.data());
    for (int j = 0; j < coding_.group_weights(); ++j) {
      const int32_t column = feedback_.order[first + j];
      const float weight = rows[r * columns_ + column];
      const float error = weight - groups_.x[j][r] + rounded.misses[j][r];
      terms.codes[column % kSpanWeights] = codes[j];
      errors_[first + j][r] = error;
      sums_ += {error * error, weight * weight};
    }
  }
}

}  // namespace tileq::search
