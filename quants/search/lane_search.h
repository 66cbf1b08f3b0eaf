// The search for one vector's worth of groups. Included inside a target region: see
// base/simd/target.h.
#pragma once

#include <limits>

#include "base/simd/target.h"
#include "quants/search/groups.h"

namespace tileq::search {

template <class S, int kCells>
class LaneSearch {
 public:
  TILEQ_INLINE LaneSearch(const Settings& settings, const Groups& groups, int lane)
      : settings_(settings),
        coding_(settings.coding),
        rounding_(settings.rounding),
        groups_(groups),
        lane_(lane),
        lowest_(S::splat(rounding_.lowest * kCellsPerLevel)),
        highest_(S::splat(rounding_.highest * kCellsPerLevel)) {}

  void fit_freely(std::array<FreeFit, 2>& out) const {
    Floats smallest{};
    Floats largest{};
    for (int j = 0; j < coding_.group_weights(); ++j) {
      smallest = S::min(smallest, get(groups_.x[j]));
      largest = S::max(largest, get(groups_.x[j]));
    }
    // No fp16 scale reaches smaller weights, and their sums would underflow.
    const auto is_negligible = largest - smallest < 1e-10F;
    smallest = is_negligible ? Floats{} : smallest;
    largest = is_negligible ? Floats{} : largest;
    if (coding_.has_minimums()) {
      put(out[0], fit_scale_and_minimum(smallest, largest));
      put(out[1], {});
    } else {
      const Floats extreme = -smallest > largest ? smallest : largest;
      put(out[0], fit_scale(extreme, rounding_.lowest));
      put(out[1], fit_scale(extreme, rounding_.highest));
    }
  }

  void fit_integers(const GroupFactor* factor, const Lanes& block_scales,
                    const Lanes& block_minimums, IntegerFit& out) const {
    const Floats block_scale = get(block_scales);
    const Floats block_minimum = get(block_minimums);
    const auto first = static_cast<float>(settings_.scales.first);
    const auto step = static_cast<float>(settings_.scales.step);
    const int reach = factor == nullptr ? settings_.integer_reach : settings_.feedback_reach;
    const int last_code = settings_.scales.count - 1;
    const int minimum_reach = coding_.has_minimums() ? 1 : 0;
    Integers best;
    best.error = S::splat(std::numeric_limits<float>::infinity());
    for (int end = 0; end < (coding_.has_minimums() ? 1 : 2); ++end) {
      const Floats integer = ratio(get(groups_.free[end].scale), block_scale);
      const Floats stride = S::max(
          S::abs(integer) * (settings_.step / (step * static_cast<float>(settings_.largest_level))),
          S::splat(1.0F));
      // At the end of their range, the candidates all go to one side.
      const Floats margin =
          S::min(stride * static_cast<float>(reach), S::splat(static_cast<float>(last_code) / 2));
      const Floats centre = stored(
          S::min(S::max((integer - first) / step, margin), static_cast<float>(last_code) - margin),
          0, last_code);
      const Floats minimum = stored(ratio(get(groups_.free[end].minimum), block_minimum), 0,
                                    settings_.largest_minimum);
      for (int k = -reach; k <= reach; ++k) {
        const Floats code =
            stored(centre + stride * static_cast<float>(k), settings_.first_scale_code, last_code);
        for (int m = -minimum_reach; m <= minimum_reach; ++m) {
          try_integers(
              factor, {code, stored(minimum + static_cast<float>(m), 0, settings_.largest_minimum)},
              block_scale * (first + step * code), block_minimum, best);
        }
      }
    }
    put(out.scale_code, best.code);
    put(out.minimum, best.minimum);
    put(out.shifted, best.shifted);
    put(out.error, best.error);
    if (factor != nullptr) return;

    const Floats integer = first + step * best.code;
    const Floats minimum = block_minimum * best.minimum;
    const Moments sums =
        measure(block_scale * integer, minimum, best.shifted * static_cast<float>(settings_.shift));
    put(out.square, integer * integer * sums.qq);
    put(out.slope, integer * (sums.xq + minimum * sums.q - block_scale * integer * sums.qq));
  }

  void round(const GroupFactor* factor, const Line& line, Rounded& out) const {
    const Floats scale = get(line.scale) / static_cast<float>(rounding_.stretch);
    put(out.error, round_in_turn(factor, scale, get(line.offset), &out));
  }

 private:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  static constexpr float kCellsPerLevel = kCells == 0 ? 1 : kCells / 256.0F;

  struct Free {
    Floats scale{};
    Floats minimum{};
    Floats error{};
  };
  struct Integers {
    Floats code{};
    Floats minimum{};
    Floats shifted{};
    Floats error{};
  };
  // With q for level + shift: the sums of w, w x, w q, w q q and w x q.
  struct Moments {
    Floats w{};
    Floats x{};
    Floats q{};
    Floats qq{};
    Floats xq{};
  };

  TILEQ_INLINE Floats get(const Lanes& lanes) const { return S::load(&lanes[lane_]); }
  TILEQ_INLINE void put(Lanes& lanes, Floats value) const { S::store(&lanes[lane_], value); }
  TILEQ_INLINE void put(FreeFit& out, const Free& fit) const {
    put(out.scale, fit.scale);
    put(out.minimum, fit.minimum);
    put(out.error, fit.error);
  }
  TILEQ_INLINE static Floats ratio(Floats numerator, Floats denominator) {
    return denominator == 0.0F ? Floats{} : numerator / denominator;
  }
  TILEQ_INLINE static Floats stored(Floats value, int low, int high) {
    return S::to_floats(S::round(S::min(S::max(value, S::splat(static_cast<float>(low))),
                                        S::splat(static_cast<float>(high)))));
  }
  TILEQ_INLINE static void keep_better(const Free& trial, Free& best) {
    const auto is_better = trial.error < best.error;
    best = {is_better ? trial.scale : best.scale, is_better ? trial.minimum : best.minimum,
            is_better ? trial.error : best.error};
  }

  // These count in cells.
  TILEQ_INLINE Ints cell_of(Floats value) const {
    return S::round(S::min(S::max(value, lowest_), highest_));
  }
  TILEQ_INLINE static Ints look_up(const Rounding::Table& table, Ints cell) {
    if constexpr (kCells == 0) {
      return cell;
    } else {
      return S::template look_up_words<kCells>(table.data(), cell);
    }
  }
  TILEQ_INLINE static Floats midpoint(Ints gap) { return S::from_bits(gap & ~0xFFFF); }
  TILEQ_INLINE static Floats half(Ints gap) { return S::from_bits(gap << 16); }
  TILEQ_INLINE Floats nearest(Floats value) const {
    if (kCells == 0) return S::to_floats(cell_of(value));
    const Ints gap = look_up(rounding_.gaps, cell_of(value));
    return value < midpoint(gap) ? midpoint(gap) - half(gap) : midpoint(gap) + half(gap);
  }
  TILEQ_INLINE Ints nearest_code(Floats value) const {
    const Ints cell = cell_of(value);
    if (kCells == 0) return cell + settings_.zero_code;
    const Ints lower = look_up(rounding_.lower_codes, cell);
    return value < midpoint(look_up(rounding_.gaps, cell)) ? lower : lower + 1;
  }

  Moments measure(Floats scale, Floats minimum, Floats shift) const {
    const Floats inverse = ratio(S::splat(kCellsPerLevel), scale);
    const Floats bias = minimum * inverse - shift * kCellsPerLevel;
    Moments sums;
    for (int j = 0; j < coding_.group_weights(); ++j) {
      const Floats x = get(groups_.x[j]);
      const Floats w = get(groups_.w[j]);
      const Floats q = nearest(x * inverse + bias) * (1 / kCellsPerLevel) + shift;
      sums = {sums.w + w, sums.x + w * x, sums.q + w * q, sums.qq + w * q * q, sums.xq + w * q * x};
    }
    return sums;
  }

  // The weighted squared errors without the shift and with it. Most of the search's time goes here.
  template <bool kShifts>
  TILEQ_INLINE void find_errors(Floats scale, Floats minimum, Floats (&out)[2]) const {
    // A scale of zero leaves the errors that a tiny one would.
    const Floats cell = S::max(S::abs(scale), S::splat(1e-15F)) * (1 / kCellsPerLevel);
    const Floats inverse = (scale < 0.0F ? S::splat(-1.0F) : S::splat(1.0F)) / cell;
    const Floats bias = minimum * inverse;
    const Floats shift = S::splat(static_cast<float>(settings_.shift) * kCellsPerLevel);
    Floats plain{};
    Floats shifted{};
    for (int j = 0; j < coding_.group_weights(); ++j) {
      const Floats w = get(groups_.w[j]);
      Floats value = get(groups_.x[j]) * inverse;
      if (!kShifts) value += bias;
      const Ints gap = look_up(rounding_.shared_gaps, cell_of(value));
      const Floats above = value - (kCells == 0 ? S::to_floats(gap) : midpoint(gap));
      const Floats miss = kCells == 0 ? above : S::abs(above) - half(gap);
      plain += w * miss * miss;
      if (!kShifts) continue;
      const Floats shifted_miss = S::abs(above - shift) - half(gap);
      shifted += w * shifted_miss * shifted_miss;
    }
    out[0] = plain * cell * cell;
    out[1] = shifted * cell * cell;
  }

  // The weighted squared error, under any feedback. It fills in the rest of `out`, if there is one.
  TILEQ_INLINE Floats round_in_turn(const GroupFactor* factor, Floats scale, Floats offset,
                                    Rounded* out) const {
    const Floats inverse = ratio(S::splat(kCellsPerLevel), scale);
    Floats errors[kMaxGroupWeights];
    Floats plain{};
    Floats squares{};
    Floats sum{};
    Ints four{};
    for (int j = 0; j < coding_.group_weights(); ++j) {
      const Floats x = get(groups_.x[j]) - offset;
      Floats target = x;
      for (int k = 0; factor != nullptr && k < j; ++k) target += errors[k] * (*factor)[j][k];
      const Floats level = nearest(target * inverse) * (1 / kCellsPerLevel);
      errors[j] = x - level * scale;
      const Floats left = target - level * scale;
      sum += get(groups_.w[j]) * left * left;
      if (out == nullptr) continue;
      four = (j % 4 == 0 ? Ints{} : four) | nearest_code(target * inverse) << (8 * (j % 4));
      S::store_ints(&out->codes[j / 4][lane_], four);
      put(out->misses[j], errors[j]);
      plain += errors[j] * errors[j];
      squares += get(groups_.x[j]) * get(groups_.x[j]);
    }
    if (out != nullptr) {
      put(out->plain_error, plain);
      put(out->squares, squares);
    }
    return sum;
  }

  TILEQ_INLINE void try_integers(const GroupFactor* factor, const Integers& trial, Floats scale,
                                 Floats block_minimum, Integers& best) const {
    const Floats minimum = block_minimum * trial.minimum;
    // Only tables have shifts, and they have no minimums.
    const bool shifts = kCells > 0 && settings_.shift != 0;
    Floats errors[2] = {};
    if (factor == nullptr)
      shifts ? find_errors<true>(scale, minimum, errors)
             : find_errors<false>(scale, minimum, errors);
    for (int shifted = 0; shifted <= (shifts ? 1 : 0); ++shifted) {
      const Floats offset = scale * static_cast<float>(shifted * settings_.shift) - minimum;
      const Floats error =
          factor == nullptr ? errors[shifted] : round_in_turn(factor, scale, offset, nullptr);
      const auto is_better = error < best.error;
      best = {is_better ? trial.code : best.code, is_better ? trial.minimum : best.minimum,
              is_better ? S::splat(static_cast<float>(shifted)) : best.shifted,
              is_better ? error : best.error};
    }
  }

  // Puts the largest weight near `end_level`, rounds, and solves for the scale that suits those
  // codes.
  Free fit_scale(Floats extreme, float end_level) const {
    Free best;
    for (int k = -settings_.free_reach; k <= settings_.free_reach; ++k) {
      const float level = end_level + static_cast<float>(k) * settings_.step;
      if (level * end_level <= 0) continue;
      const Moments sums = measure(extreme / level, Floats{}, Floats{});
      const Floats scale = extreme == 0.0F ? Floats{} : ratio(sums.xq, sums.qq);
      keep_better({scale, Floats{}, -scale * sums.xq}, best);
    }
    return best;
  }

  // The same with a line through the codes, whose minimum cannot be negative. Candidates stretch
  // the group's range and hold either of its ends in place.
  Free fit_scale_and_minimum(Floats smallest, Floats largest) const {
    Free best;
    for (int k = -settings_.free_reach; k <= settings_.free_reach; ++k) {
      const float stretch = static_cast<float>(k) * settings_.step;
      for (const float lowest_level : {0.0F, -stretch}) {
        const Floats guess = (largest - smallest) / (rounding_.highest + stretch);
        const Moments sums = measure(guess, lowest_level * guess - smallest, Floats{});
        const Floats mean_q = ratio(sums.q, sums.w);
        const Floats spread = sums.qq - mean_q * sums.q;
        // With all codes alike the slope is rounding noise, and the guess stands.
        const Floats slope =
            spread > 1e-4F * sums.qq ? (sums.xq - mean_q * sums.x) / spread : guess;
        const Floats wanted = guess == 0.0F ? Floats{} : slope * mean_q - ratio(sums.x, sums.w);
        const Floats scale = wanted > 0.0F ? slope : ratio(sums.xq, sums.qq);
        const Floats minimum = S::max(wanted, Floats{});
        keep_better({scale, minimum, minimum * sums.x - scale * sums.xq}, best);
      }
    }
    return best;
  }

  const Settings& settings_;
  const Coding& coding_;
  const Rounding& rounding_;
  const Groups& groups_;
  int lane_;
  Floats lowest_;
  Floats highest_;
};

}  // namespace tileq::search
