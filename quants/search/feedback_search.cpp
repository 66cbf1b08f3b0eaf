#include "quants/search/feedback_search.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace tileq::search {

FeedbackSearch::FeedbackSearch(const Settings& settings, const Feedback& feedback,
                               std::span<const float> importance)
    : settings_(settings),
      coding_(settings.coding),
      feedback_(feedback),
      columns_(std::ssize(importance)),
      spans_(ceil_div(columns_, kSpanWeights)),
      cost_scale_(1 / std::ranges::max(feedback.costs)),
      plain_(settings, importance),
      errors_(columns_) {}

std::span<const Terms> FeedbackSearch::fit(std::span<const float> rows) {
  const int64_t count = std::ssize(rows) / columns_;
  terms_.resize(count * spans_);
  for (int64_t r = 0; r < count && coding_.has_integer_scales(); ++r) {
    std::ranges::copy(plain_.fit(rows.subspan(r * columns_, columns_)), &terms_[r * spans_]);
  }
  for (int64_t first = 0; first < columns_; first += coding_.group_weights) {
    load_group(rows, first);
    fit_group(rows, first);
  }
  return terms_;
}

// Loads the values that would make up for all earlier errors, if they needed no rounding.
void FeedbackSearch::load_group(std::span<const float> rows, int64_t first) {
  const int size = coding_.group_weights;
  std::array<Lanes, kMaxGroupWeights> moves;
  for (int j = 0; j < size; j += Feedback::kPanelColumns) {
    settings_.kernels.pull(std::span(errors_).first(first),
                           &feedback_.pulls[Feedback::pull_at(0, first + j)], &moves[j]);
  }
  std::array<float, kGroupLanes * kMaxGroupWeights> x;
  std::array<float, kGroupLanes * kMaxGroupWeights> w;
  const int64_t count = std::ssize(rows) / columns_;
  for (int j = 0; j < size; ++j) {
    Lanes move = moves[j];
    for (int k = 0; k < j; ++k) {
      const float pull = pulls_[j][k] = feedback_.pulls[Feedback::pull_at(first + k, first + j)];
      for (int i = 0; i < kGroupLanes; ++i) move[i] -= moves[k][i] * pull;
    }
    moves[j] = move;
    for (int64_t r = 0; r < count; ++r) {
      x[r * size + j] = rows[r * columns_ + feedback_.order[first + j]] + move[r];
      w[r * size + j] = feedback_.costs[first + j] * cost_scale_;
    }
  }
  groups_.load(settings_, std::span(x).first(count * size), std::span(w).first(count * size));
  groups_.fit_freely();
}

void FeedbackSearch::fit_group(std::span<const float> rows, int64_t first) {
  const int64_t count = std::ssize(rows) / columns_;
  const int group = feedback_.order[first] % kSpanWeights / coding_.group_weights;
  const auto terms_of = [&](int64_t r) -> Terms& {
    return terms_[r * spans_ + feedback_.order[first] / kSpanWeights];
  };
  if (coding_.has_integer_scales()) {
    Lanes unit{};
    Lanes minimum_unit{};
    for (int64_t r = 0; r < count; ++r) {
      unit[r] = terms_of(r).scale;
      minimum_unit[r] = terms_of(r).minimum_scale;
    }
    const IntegerFit fit = groups_.fit_integers(unit, minimum_unit, &pulls_);
    for (int r = 0; r < count; ++r) fit.store(r, group, terms_of(r));
  } else {
    const FreeFit fit = groups_.fit_halves(pulls_);
    for (int64_t r = 0; r < count; ++r) {
      terms_of(r).float_scales[group] = fit.scale[r];
      terms_of(r).float_minimums[group] = fit.minimum[r];
    }
  }

  Lanes scale{};
  Lanes minimum{};
  Lanes shifted{};
  for (int64_t r = 0; r < count; ++r) {
    scale[r] = terms_of(r).scale * coding_.group_scale(terms_of(r), group);
    minimum[r] = coding_.minimum(terms_of(r), group);
    shifted[r] = terms_of(r).shifted[group];
  }
  const Rounded rounded = groups_.round_in_turn(pulls_, scale, minimum, shifted);
  for (int64_t r = 0; r < count; ++r) {
    Terms& terms = terms_of(r);
    const float shift = shifted[r] * static_cast<float>(coding_.shift);
    for (int j = 0; j < coding_.group_weights; ++j) {
      const int32_t column = feedback_.order[first + j];
      const float level = rounded.levels[j][r];
      terms.codes[column % kSpanWeights] = settings_.rounding.code(level);
      errors_[first + j][r] =
          rows[r * columns_ + column] - (scale[r] * (level + shift) - minimum[r]);
    }
  }
}

}  // namespace tileq::search
