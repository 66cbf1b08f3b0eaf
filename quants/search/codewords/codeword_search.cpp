#include "quants/search/codewords/codeword_search.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/arithmetic.h"
#include "quants/search/feedback_search.h"

namespace tileq::search {
namespace {

// Tuned by KL divergence on SmolLM2.
constexpr float kSizeFit = 0.92F;  // The weights' root mean square, as a share of the levels'.
constexpr float kPeakFit = 1.15F;  // The largest level, as a multiple of the largest weight.
constexpr float kRoom = 1.15F;     // The largest stored scale, over the largest estimate.
constexpr float kSpread = 0.4F;    // The range of a group's trials, as a share of its estimate.
constexpr float kLeeway = 0.25F;   // See GroupTask::limits.
constexpr float kRegrowth = 0.0F;
constexpr float kByRow = 1.0F;
constexpr float kTrials = 1.0F;
constexpr float kMoves = 1.0F;
constexpr float kPower = 1.0F;
constexpr float kNoise = 1.2F;
constexpr float kLifts = 0.0F;
constexpr float kReach = 2.8F;
constexpr float kGrain = 0.0F;

// An octet's error follows a mean of its importances that is below the arithmetic one.
OctetLimits limits_for(std::span<const float> importance) {
  OctetLimits shares{};
  float total = 0;
  for (size_t first = 0; first < importance.size(); first += kOctetWeights) {
    float roots = 0;
    for (const float each : importance.subspan(first, kOctetWeights)) roots += std::sqrt(each);
    shares[first / kOctetWeights] = total += roots * roots;
  }
  for (float& share : shares) share = kLeeway + (1 - kLeeway) * share / total;
  return shares;
}

}  // namespace

CodewordSearch::CodewordSearch(const Settings& settings, const Format& format,
                               const Feedback* feedback, std::span<const float> importance)
    : settings_(settings),
      coding_(settings.coding),
      book_(book_of(format)),
      feedback_(feedback),
      importance_(importance),
      columns_(std::ssize(importance)),
      spans_(ceil_div(columns_, kSpanWeights)),
      block_weights_(coding_.has<RowScales>() ? columns_ : kSpanWeights),
      weights_(columns_),
      decoded_(columns_),
      errors_(feedback != nullptr ? columns_ : 0),
      block_scales_(columns_ / block_weights_) {
  for (int code = 0; code < settings.scales.count; ++code) {
    const float value = settings.scales.unit * static_cast<float>(settings.scales.value(code));
    stored_scales_.push_back({std::fabs(value), value, code});
  }
  std::ranges::stable_sort(stored_scales_, {}, &StoredScale::size);
  for (int64_t first = 0; first < columns_; first += kSliceWeights) {
    const auto slice = importance.subspan(first, kSliceWeights);
    const float largest = std::ranges::max(slice);
    for (const float each : slice)
      relative_importance_.push_back(std::pow(std::max(each / largest, 1e-12F), kPower));
    if (feedback != nullptr)
      slice_feedback_.emplace_back(*feedback, importance, first, book_.columns);
  }
}

std::span<const Terms> CodewordSearch::fit(std::span<const float> rows) {
  load(rows);
  choose_block_scales();
  for (int64_t place = 0; place < columns_; place += kSliceWeights) fit_slice(place);
  for (int64_t first = 0; first < columns_; first += block_weights_) finish_block(first);
  return terms_;
}

void CodewordSearch::load(std::span<const float> rows) {
  rows_ = static_cast<int>(std::ssize(rows) / columns_);
  terms_.assign(rows_ * spans_, {});
  for (int64_t j = 0; j < columns_; ++j) {
    weights_[j] = {};
    for (int r = 0; r < rows_; ++r) weights_[j][r] = rows[r * columns_ + j];
  }
}

// Every weight has some say, or a few important ones could leave the rest far out of range.
Lanes CodewordSearch::estimate_scale(const Lanes* x, const float* importance) const {
  const int size = coding_.group_weights();
  Lanes squares{};
  Lanes largest{};
  float total = 0;
  for (int j = 0; j < size; ++j) {
    const float say = std::sqrt(importance[j]);
    total += say;
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) {
      squares[r] += say * x[j][r] * x[j][r];
      largest[r] = std::max(largest[r], std::fabs(x[j][r]));
    }
  }
  Lanes scale;
  const float mix =
      std::clamp((static_cast<float>(coding_.code_bits_per_weight()) - 1.5F) / 3, 0.0F, 0.6F);
  const float by_size = (1 - mix) / (kSizeFit * book_.suited_size * std::sqrt(total));
  const float by_largest = mix * kPeakFit / static_cast<float>(settings_.largest_level);
#pragma omp simd
  for (int r = 0; r < kGroupLanes; ++r)
    scale[r] = by_size * std::sqrt(squares[r]) + by_largest * largest[r];
  if (kLifts == 0) return scale;
  const float top = std::min(book_.largest_level, kReach * book_.suited_size);
  const float noise = kNoise * book_.suited_size * std::exp2(-static_cast<float>(coding_.code_bits_per_weight()));
  float bottom = book_.is_trellis() ? 0 : 1000;
  for (float l : book_.letters) if (l != 0) bottom = std::min(bottom, std::fabs(l));
  Lanes best = scale;
  Lanes least;
  least.fill(INFINITY);
  for (int lift = 0; lift <= kLifts; ++lift) {
    Lanes error{};
    for (int j = 0; j < size; ++j) {
      const float w = importance[j];
#pragma omp simd
      for (int r = 0; r < kGroupLanes; ++r) {
        const float a = std::fabs(x[j][r]);
        const float miss = std::max(std::max(a - top * scale[r], bottom * scale[r] - a), std::min(noise * scale[r], std::max(kGrain * noise * scale[r], a - bottom * scale[r])));
        error[r] += w * miss * miss;
      }
    }
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) {
      best[r] = error[r] < least[r] ? scale[r] : best[r];
      least[r] = std::min(least[r], error[r]);
      scale[r] *= 1.3F;
    }
  }
  return best;
}

void CodewordSearch::choose_block_scales() {
  const float to_block = kRoom / stored_scales_.back().size;
  for (int64_t first = 0; first < columns_; first += block_weights_) {
    Lanes largest{};
    for (int64_t j = first; j < first + block_weights_; j += coding_.group_weights()) {
      const Lanes scale = estimate_scale(&weights_[j], &relative_importance_[j]);
#pragma omp simd
      for (int r = 0; r < kGroupLanes; ++r) largest[r] = std::max(largest[r], scale[r]);
    }
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r)
      block_scales_[first / block_weights_][r] = settings_.storable(largest[r] * to_block);
  }
}

// `place` is where the slice comes in the order of rounding.
void CodewordSearch::fit_slice(int64_t place) {
  const int64_t first =
      feedback_ == nullptr ? place : feedback_->order[place] / kSliceWeights * kSliceWeights;
  Columns x;
  SliceMetric metric;
  for (int j = 0; j < kSliceWeights; ++j) {
    x[j] = weights_[first + book_.columns[j]];
    metric.importance[j] = relative_importance_[first + book_.columns[j]];
  }
  if (feedback_ != nullptr) {
    const SliceFeedback& own = slice_feedback_[place / kSliceWeights];
    const Columns moves =
        find_moves(settings_.kernels, *feedback_, std::span(errors_).first(place), kSliceWeights);
    for (int j = 0; j < kSliceWeights; ++j) {
#pragma omp simd
      for (int r = 0; r < kGroupLanes; ++r) x[j][r] += kMoves * moves[own.places[j]][r];
    }
    metric = {own.importance, &own.moves};
  }

  const Lanes& block_scale = block_scales_[first / block_weights_];
  const int size = coding_.group_weights();
  Columns errors;
  for (int start = 0; start < kSliceWeights; start += size) {
    fit_group({book_, metric, x, errors, start, size, rows_,
               limits_for(std::span(metric.importance).subspan(start, size))},
              block_scale);
    Lanes scale{};
    for (int r = 0; r < rows_; ++r) {
      const auto code = static_cast<uint8_t>(fit_.scale_code[r]);
      terms_[r * spans_ + first / kSpanWeights].scale_codes[(first % kSpanWeights + start) / size] =
          code;
      scale[r] = block_scale[r] *
                 (settings_.scales.unit * static_cast<float>(settings_.scales.value(code)));
    }
    for (int j = start; j < start + size; ++j) {
      Lanes& decoded = decoded_[first + book_.columns[j]];
#pragma omp simd
      for (int r = 0; r < kGroupLanes; ++r) {
        decoded[r] = scale[r] * fit_.levels[j][r];
        errors[j][r] = x[j][r] - decoded[r];
      }
    }
  }
  store_slice(first);
  for (int64_t k = place; feedback_ != nullptr && k < place + kSliceWeights; ++k) {
    const int32_t column = feedback_->order[k];
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) errors_[k][r] = weights_[column][r] - decoded_[column][r];
  }
}

// Stored scales of either sign are in one list by size, so an odd stride takes the signs in turn.
void CodewordSearch::fit_group(const GroupTask& task, const Lanes& block_scale) {
  const auto last = static_cast<int>(stored_scales_.size()) - 1;
  const Lanes estimate = estimate_scale(&task.x[task.first], &task.metric.importance[task.first]);
  const int trials =
      std::ranges::max(estimate) == 0
          ? 1
          : std::min(last + 1,
                     static_cast<int>(kTrials * static_cast<float>(settings_.codeword_trials)));
  IntLanes starts{};
  IntLanes strides{};
  for (int r = 0; r < rows_; ++r) {
    const float wanted = block_scale[r] == 0 ? 0 : estimate[r] / block_scale[r];
    const int above = std::min(
        last,
        static_cast<int>(std::ranges::lower_bound(stored_scales_, wanted, {}, &StoredScale::size) -
                         stored_scales_.begin()));
    const bool is_nearer_below =
        above > 0 && 2 * wanted < stored_scales_[above].size + stored_scales_[above - 1].size;
    strides[r] =
        static_cast<int>(static_cast<float>(above) * kSpread / static_cast<float>(trials)) | 1;
    // An even number lie on both sides of the estimate.
    const int centre = trials % 2 == 1 && is_nearer_below ? above - 1 : above;
    const int reach = strides[r] * (trials - 1);
    starts[r] = std::max(0, std::min(centre - (reach + 1) / 2, last - reach));
  }
  fit_.error.fill(std::numeric_limits<float>::infinity());
  const auto* trees = std::get_if<std::vector<CodewordTree>>(&book_.index);
  for (int turn = 0; turn < trials; ++turn) {
    // From the middle outwards, so that poor trials meet a good one and are given up early.
    const int k = trials / 2 + (turn % 2 == 0 ? turn / 2 : -(turn + 1) / 2);
    Trial trial{};
    for (int r = 0; r < rows_; ++r) {
      const StoredScale& stored = stored_scales_[std::min(starts[r] + k * strides[r], last)];
      trial.scale[r] = block_scale[r] * stored.value;
      trial.scale_code[r] = stored.code;
    }
    settings_.kernels.try_codewords(task, trial, fit_);
    trial.shift = coding_.get<GroupShift>().amount;
    trial.tree = trees != nullptr && trees->size() > 1 ? 1 : 0;
    if (trial.shift != 0 || trial.tree != 0) settings_.kernels.try_codewords(task, trial, fit_);
  }
}

void CodewordSearch::store_slice(int64_t first) {
  const auto* table = std::get_if<NibbleTable>(&book_.index);
  const auto start = static_cast<int>(first % kSpanWeights);
  const int size = book_.weights;
  const int shift_weights = coding_.shift_weights();
  for (int r = 0; r < rows_; ++r) {
    Terms& terms = terms_[r * spans_ + first / kSpanWeights];
    for (int j = 0; j < kSliceWeights; j += shift_weights)
      terms.shifted[(start + j) / shift_weights] = fit_.codewords[j / size][r] / GroupFit::kShifted;
    for (int i = 0, index = start / size; i < kSliceWeights / size; ++i) {
      const int codeword = fit_.codewords[i][r] & 0xFFFF;
      if (coding_.has_codewords()) {
        terms.set_wide_code(index + i, table != nullptr ? table->codes[codeword] : codeword);
      } else {
        for (int j = 0; j < size; ++j)
          terms.codes[start + book_.columns[i * size + j]] = Codebook::digit(codeword, size, j);
      }
    }
    for (int j = 0; coding_.has_signs() && j < kSliceWeights; ++j)
      terms.signs[(start + j) / kOctetWeights] |= (fit_.levels[j][r] < 0 ? 1 : 0)
                                                  << (j % kOctetWeights);
  }
}

void CodewordSearch::finish_block(int64_t first) {
  std::array<double, kGroupLanes> whole{}, kept{};
  const bool by_row = kByRow != 0;
  for (int64_t j = by_row ? 0 : first; j < (by_row ? columns_ : first + block_weights_); ++j) {
    const double w = std::sqrt(importance_[j]);
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) {
      whole[r] += w * weights_[j][r] * weights_[j][r];
      kept[r] += w * weights_[j][r] * decoded_[j][r];
    }
  }
  const Lanes& old = block_scales_[first / block_weights_];
  Lanes factors{};
  for (int r = 0; r < rows_; ++r) {
    double wanted = kept[r] > 0 ? whole[r] / kept[r] : 1;
    wanted = 1 + (wanted - 1) * kRegrowth;
    const float scale =
        settings_.storable(old[r] * static_cast<float>(std::clamp(wanted, 0.5, 2.0)));
    factors[r] = old[r] == 0 ? 0 : scale / old[r];
    for (int64_t j = first; j < first + block_weights_; j += kSpanWeights)
      terms_[r * spans_ + j / kSpanWeights].scale = scale;
  }
  Lanes errors{}, squares{};
  for (int64_t j = first; j < first + block_weights_; ++j) {
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) {
      const float error = weights_[j][r] - factors[r] * decoded_[j][r];
      errors[r] += error * error;
      squares[r] += weights_[j][r] * weights_[j][r];
    }
  }
  for (int r = 0; r < rows_; ++r) sums_ += {errors[r], squares[r]};
}

}  // namespace tileq::search
