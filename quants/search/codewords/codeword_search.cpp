#include "quants/search/codewords/codeword_search.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/arithmetic.h"
#include "quants/search/feedback_search.h"

namespace tileq::search {
namespace {

// Tuned by KL divergence on SmolLM2.
constexpr float kSizeFit = 1.05F;  // The weights' root mean square, as a share of the levels'.
constexpr float kPeakFit = 1.5F;   // The largest level, as a multiple of the largest weight.
constexpr float kRoom = 1.15F;     // The largest stored scale, over the largest estimate.
constexpr float kSpread = 0.5F;    // The range of a group's trials, as a share of its estimate.
constexpr float kLeeway = 0.3F;    // See GroupTask.
constexpr float kRegrowth = 0.2F;  // How much of the shrinking by least squares is undone.

// The fewer weights decide a group's error, the more it varies from one scale to the next, and the
// more trials it repays.
float trial_multiple(std::span<const float> importance) {
  float sum = 0;
  float squares = 0;
  for (const float each : importance) {
    sum += each;
    squares += each * each;
  }
  const float unevenness = static_cast<float>(importance.size()) * squares / (sum * sum);
  return std::clamp(unevenness / 4, 1.0F, 4.0F);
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
  std::ranges::sort(stored_scales_, {},
                    [](const StoredScale& each) { return std::pair(each.size, each.code); });
  for (int64_t first = 0; first < columns_; first += kSliceWeights) {
    const auto slice = importance.subspan(first, kSliceWeights);
    const float largest = std::ranges::max(slice);
    for (const float each : slice) relative_importance_.push_back(std::max(each / largest, 1e-12F));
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
  Lanes squares{};
  if (rows_ < kGroupLanes) std::ranges::fill(weights_, Lanes{});
  for (int64_t first = 0; first < columns_; first += kSliceWeights) {
    for (int r = 0; r < rows_; ++r) {
      for (int64_t j = first; j < first + kSliceWeights; ++j)
        weights_[j][r] = rows[r * columns_ + j];
    }
  }
  for (const Lanes& column : weights_) {
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) squares[r] += column[r] * column[r];
  }
  for (int r = 0; r < kGroupLanes; ++r)
    inverse_squares_[r] = static_cast<float>(columns_) / std::max(squares[r], 1e-30F);
}

// Least squares clips a row's large weights, which costs a model more than their squares say.
void CodewordSearch::find_emphasis(const Lanes* x, int count, Lanes* out) const {
  for (int j = 0; j < count; ++j) {
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r)
      out[j][r] = std::sqrt(1 + x[j][r] * x[j][r] * inverse_squares_[r]);
  }
}

// Every weight has some say, or a few important ones could leave the rest far out of range.
Lanes CodewordSearch::estimate_scale(const Lanes* x, const Lanes* emphasis,
                                     const float* importance) const {
  Lanes squares{};
  Lanes largest{};
  Lanes total{};
  for (int j = 0; j < coding_.group_weights(); ++j) {
    const float root = std::sqrt(importance[j]);
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) {
      const float say = root * emphasis[j][r];
      const float size = std::fabs(x[j][r]);
      total[r] += say;
      squares[r] += say * size * size;
      largest[r] = size > largest[r] ? size : largest[r];
    }
  }
  Lanes scale;
  // The finer a format's levels, the less clipping it can afford.
  const auto bits = static_cast<float>(coding_.code_bits_per_weight());
  const float mix = std::clamp((bits - 1.5F) * 0.23F, 0.0F, 0.42F);
  const float by_size = (1 - mix) / (kSizeFit * book_.suited_size);
  const float by_largest = mix * kPeakFit / static_cast<float>(settings_.largest_level);
#pragma omp simd
  for (int r = 0; r < kGroupLanes; ++r)
    scale[r] = by_size * std::sqrt(squares[r] / total[r]) + by_largest * largest[r];
  return scale;
}

void CodewordSearch::choose_block_scales() {
  const float to_block = kRoom / stored_scales_.back().size;
  for (int64_t first = 0; first < columns_; first += block_weights_) {
    Lanes largest{};
    for (int64_t j = first; j < first + block_weights_; j += coding_.group_weights()) {
      Columns emphasis;
      find_emphasis(&weights_[j], coding_.group_weights(), emphasis.data());
      const Lanes scale = estimate_scale(&weights_[j], emphasis.data(), &relative_importance_[j]);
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
  std::array<float, kSliceWeights> importance{};
  const GroupFactor* factor = nullptr;
  for (int j = 0; j < kSliceWeights; ++j) {
    x[j] = weights_[first + book_.columns[j]];
    importance[j] = relative_importance_[first + book_.columns[j]];
  }
  if (feedback_ != nullptr) {
    const SliceFeedback& own = slice_feedback_[place / kSliceWeights];
    const Columns moves =
        find_moves(settings_.kernels, *feedback_, std::span(errors_).first(place), kSliceWeights);
    for (int j = 0; j < kSliceWeights; ++j) {
#pragma omp simd
      for (int r = 0; r < kGroupLanes; ++r) x[j][r] += moves[own.places[j]][r];
    }
    importance = own.importance;
    factor = &own.moves;
  }
  Columns emphasis;
  Columns says;
  find_emphasis(x.data(), kSliceWeights, emphasis.data());
  for (int j = 0; j < kSliceWeights; ++j) {
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) says[j][r] = importance[j] * emphasis[j][r];
  }

  const Lanes& block_scale = block_scales_[first / block_weights_];
  const int size = coding_.group_weights();
  Columns errors;
  for (int start = 0; start < kSliceWeights; start += size) {
    fit_group({book_, x, says, errors, factor, start, size, rows_, kLeeway},
              estimate_scale(&x[start], &emphasis[start], &importance[start]), block_scale,
              trial_multiple(std::span(importance).subspan(start, size)));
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
void CodewordSearch::fit_group(const GroupTask& task, const Lanes& estimate,
                               const Lanes& block_scale, float multiple) {
  const auto last = static_cast<int>(stored_scales_.size()) - 1;
  const int trials =
      std::ranges::max(estimate) == 0
          ? 1
          : std::min(last + 1,
                     static_cast<int>(multiple * static_cast<float>(settings_.codeword_trials)));
  const float step = kSpread * std::sqrt(multiple) / static_cast<float>(trials);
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
    strides[r] = static_cast<int>(static_cast<float>(above) * step) | 1;
    // An even number lie on both sides of the estimate.
    const int centre = trials % 2 == 1 && is_nearer_below ? above - 1 : above;
    const int reach = strides[r] * (trials - 1);
    starts[r] = std::max(0, std::min(centre - (reach + 1) / 2, last - reach));
  }
  for (Lanes& error : fit_.errors) error.fill(std::numeric_limits<float>::infinity());
  const auto* grids = std::get_if<std::vector<CodewordGrid>>(&book_.index);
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
    trial.grid = grids != nullptr && grids->size() > 1 ? 1 : 0;
    if (trial.shift != 0 || trial.grid != 0) settings_.kernels.try_codewords(task, trial, fit_);
  }
}

void CodewordSearch::store_slice(int64_t first) {
  const auto* table = std::get_if<NibbleTable>(&book_.index);
  const auto start = static_cast<int>(first % kSpanWeights);
  const int codewords = kSliceWeights / book_.weights;
  const int index = start / book_.weights;
  const int shift_codewords = coding_.shift_weights() / book_.weights;
  const int first_shift = start / coding_.shift_weights();
  for (int r = 0; r < rows_; ++r) {
    Terms& terms = terms_[r * spans_ + first / kSpanWeights];
    for (int i = 0, shift = first_shift; i < codewords; i += shift_codewords)
      terms.shifted[shift++] = fit_.codewords[i][r] / GroupFit::kShifted;
    for (int i = 0; i < codewords; ++i) {
      const int codeword = fit_.codewords[i][r] & 0xFFFF;
      if (coding_.has_codewords()) {
        terms.set_wide_code(index + i, table != nullptr ? table->codes[codeword] : codeword);
      } else {
        for (int j = 0; j < 4; ++j)
          terms.codes[start + book_.columns[i * 4 + j]] = Codebook::digit(codeword, 4, j);
      }
    }
    for (int j = 0; coding_.has_signs() && j < kSliceWeights; ++j)
      terms.signs[(start + j) / kOctetWeights] |= (fit_.levels[j][r] < 0 ? 1 : 0)
                                                  << (j % kOctetWeights);
  }
}

// What the block's scale should be multiplied by, now that its codes are chosen.
Lanes CodewordSearch::refit(int64_t first) const {
  Lanes whole{};
  Lanes shared{};
  Lanes kept{};
  const float most = std::ranges::max(importance_.subspan(first, block_weights_));
  for (int64_t j = first; j < first + block_weights_; ++j) {
    Lanes emphasis;
    find_emphasis(&weights_[j], 1, &emphasis);
    const float importance = importance_[j] / most;
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) {
      const float say = importance * emphasis[r];
      whole[r] += say * weights_[j][r] * weights_[j][r];
      shared[r] += say * weights_[j][r] * decoded_[j][r];
      kept[r] += say * decoded_[j][r] * decoded_[j][r];
    }
  }
  // One very important weight could drag the scale away from the others. This is a fraction of
  // their error.
  const float reach =
      0.25F / static_cast<float>(1 << static_cast<int>(coding_.code_bits_per_weight()));
  Lanes factors;
  for (int r = 0; r < kGroupLanes; ++r) {
    const float wanted = shared[r] > 0 && kept[r] > 0 ? (1 - kRegrowth) * shared[r] / kept[r] +
                                                            kRegrowth * whole[r] / shared[r]
                                                      : 1;
    factors[r] = std::clamp(wanted, 1 - reach, 1 + reach);
  }
  return factors;
}

void CodewordSearch::finish_block(int64_t first) {
  const Lanes& old = block_scales_[first / block_weights_];
  Lanes scales = old;
  Lanes factors;
  factors.fill(1);
  // Under feedback, other blocks have made up for this one's errors as they stand.
  if (feedback_ == nullptr) {
    factors = refit(first);
    for (int r = 0; r < rows_; ++r) {
      const float scale = settings_.storable(old[r] * factors[r]);
      // A subnormal half may have too few digits to follow.
      if (std::fabs(scale - old[r] * factors[r]) < std::fabs(old[r] * (factors[r] - 1)))
        scales[r] = scale;
      factors[r] = old[r] == 0 ? 0 : scales[r] / old[r];
    }
  }
  Lanes errors{};
  Lanes squares{};
  for (int64_t j = first; j < first + block_weights_; ++j) {
#pragma omp simd
    for (int r = 0; r < kGroupLanes; ++r) {
      const float error = weights_[j][r] - factors[r] * decoded_[j][r];
      errors[r] += error * error;
      squares[r] += weights_[j][r] * weights_[j][r];
    }
  }
  for (int r = 0; r < rows_; ++r) {
    // The least fp16 scale can be too large, and most books have no codeword of zeros.
    const bool is_erased = scales[r] <= 0x1p-24F && errors[r] > squares[r];
    for (int64_t j = first; j < first + block_weights_; j += kSpanWeights)
      terms_[r * spans_ + j / kSpanWeights].scale = is_erased ? 0 : scales[r];
    sums_ += {is_erased ? squares[r] : errors[r], squares[r]};
  }
}

}  // namespace tileq::search
