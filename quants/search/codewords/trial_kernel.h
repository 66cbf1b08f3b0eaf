// Rounds a group to codewords under one trial's scale. Included inside a target region: see
// base/simd/target.h.
#pragma once

#include <utility>

#include "quants/search/codewords/nearest.h"
#include "quants/search/codewords/nearest_seed.h"
#include "quants/search/codewords/trial.h"

namespace tileq::search {

// For one vector's worth of rows, from `lane` on.
template <class S>
class LaneTrial {
 public:
  TILEQ_INLINE LaneTrial(const GroupTask& task, const Trial& trial, int lane)
      : task_(task), book_(task.book), trial_(trial), lane_(lane) {}

  void run(GroupFit& best) {
    const int end = task_.first + task_.count;
    const Floats scale = S::load(&trial_.scale[lane_]);
    const Floats inverse = scale == 0.0F ? Floats{} : 1 / scale;
    Floats errors[kSliceWeights];
    for (int j = 0; j < task_.first; ++j) errors[j] = S::load(&task_.errors[j][lane_]);
    Octet octets[kSliceWeights / kOctetWeights];
    Floats sum{};
    const Floats least = S::load(&best.errors[end / kOctetWeights - 1][lane_]);
    for (int row = 0; row < std::min(task_.rows - lane_, int{S::kLanes}); ++row)
      live_[live_count_++] = row;
    for (int first = task_.first; first < end; first += kOctetWeights) {
      if (first > task_.first && book_.is_trellis) {
        const Floats so_far = S::load(&best.errors[first / kOctetWeights - 1][lane_]);
        const Floats limit = so_far * (1 - task_.leeway) + least * task_.leeway;
        sum = sum > limit ? S::splat(std::numeric_limits<float>::infinity()) : sum;
        drop_rows(sum);
        if (live_count_ == 0) return;
      }
      Floats targets[kOctetWeights];
      Floats x[kOctetWeights];
      Floats w[kOctetWeights];
      aim(first, errors, targets);
      for (int j = 0; j < kOctetWeights; ++j) {
        x[j] = S::min(S::max(targets[j] * inverse, S::splat(-kFar)), S::splat(kFar));
        w[j] = S::load(&task_.w[first + j][lane_]);
      }
      Octet& octet = octets[first / kOctetWeights];
      if (std::holds_alternative<SingleCodes>(book_.index)) {
        round_each(x, octet);
      } else {
        round(x, w, trial_.shift, octet);
      }
      if (book_.octet_shift != 0) try_shift(x, w, octet);
      for (int j = 0; j < kOctetWeights; ++j) {
        const Floats decoded = scale * octet.levels[j];
        errors[first + j] = S::load(&task_.x[first + j][lane_]) - decoded;
        sum += w[j] * (targets[j] - decoded) * (targets[j] - decoded);
      }
      octet.error = sum;
    }

    const auto is_better = sum < least;
    const auto keep = [&](Lanes& place, Floats value) {
      S::store(&place[lane_], is_better ? value : S::load(&place[lane_]));
    };
    const auto keep_ints = [&](IntLanes& place, Ints value) {
      S::store_ints(&place[lane_], is_better ? value : S::load_ints(&place[lane_]));
    };
    keep_ints(best.scale_code, S::load_ints(&trial_.scale_code[lane_]));
    for (int first = task_.first, word = first / book_.weights; first < end;
         first += kOctetWeights) {
      const Octet& octet = octets[first / kOctetWeights];
      keep(best.errors[first / kOctetWeights], octet.error);
      for (int j = 0; j < kOctetWeights; ++j) keep(best.levels[first + j], octet.levels[j]);
      for (int i = 0; i * book_.weights < kOctetWeights; ++i)
        keep_ints(best.codewords[word++], octet.codewords[i]);
    }
  }

 private:
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  static constexpr float kFar = 1e4F;  // In levels. Errors up to it are finite.

  struct Octet {
    Floats levels[kOctetWeights];
    Ints codewords[kOctetWeights / 2];
    Floats error;  // With those before it.
  };

  // Those whose error is infinite.
  TILEQ_INLINE void drop_rows(Floats errors) {
    Lanes own;
    S::store(own.data(), errors);
    const int count = std::exchange(live_count_, 0);
    for (int i = 0; i < count; ++i) {
      live_[live_count_] = live_[i];
      live_count_ += own[live_[i]] < std::numeric_limits<float>::infinity() ? 1 : 0;
    }
  }

  // The values that would make up for the errors of the slice's earlier octets.
  TILEQ_INLINE void aim(int first, const Floats* errors, Floats (&out)[kOctetWeights]) const {
    for (int j = 0; j < kOctetWeights; ++j) out[j] = S::load(&task_.x[first + j][lane_]);
    for (int k = 0; task_.moves != nullptr && k < first; ++k) {
      TILEQ_UNROLL
      for (int j = 0; j < kOctetWeights; ++j) out[j] += errors[k] * (*task_.moves)[first + j][k];
    }
  }

  // Where an odd number are negative but must not be, the weight that minds least takes the wrong
  // sign.
  TILEQ_INLINE void choose_signs(const Floats* x, const Floats* w,
                                 Floats (&signs)[kOctetWeights]) const {
    Floats product = S::splat(1.0F);
    for (int j = 0; j < kOctetWeights; ++j) {
      signs[j] = book_.signs == Signs::kNone ? S::splat(1.0F)
                 : x[j] < 0.0F               ? S::splat(-1.0F)
                                             : S::splat(1.0F);
      product *= signs[j];
    }
    if (book_.signs != Signs::kEven) return;
    Floats least = w[0] * S::abs(x[0]);
    for (int j = 1; j < kOctetWeights; ++j) least = S::min(least, w[j] * S::abs(x[j]));
    for (int j = 0; j < kOctetWeights; ++j) {
      const auto is_least = w[j] * S::abs(x[j]) == least;
      signs[j] = is_least ? signs[j] * product : signs[j];
      product = is_least ? S::splat(1.0F) : product;
    }
  }

  void round(const Floats* x, const Floats* w, int shift, Octet& out) const {
    Floats signs[kOctetWeights];
    Floats sizes[kOctetWeights];
    choose_signs(x, w, signs);
    for (int j = 0; j < kOctetWeights; ++j) sizes[j] = x[j] * signs[j] - static_cast<float>(shift);
    for (int first = 0, i = 0; first < kOctetWeights; first += book_.weights, ++i) {
      const Ints codeword = nearest(sizes + first, w + first);
      expand(codeword, out.levels + first);
      out.codewords[i] = codeword | (shift != 0 ? GroupFit::kShifted : 0);
    }
    for (int j = 0; j < kOctetWeights; ++j)
      out.levels[j] = out.levels[j] * signs[j] + static_cast<float>(shift);
  }

  TILEQ_INLINE void round_each(const Floats* x, Octet& out) const {
    Floats levels[SingleCodes::kLevels];
    for (int i = 0; i < SingleCodes::kLevels; ++i)
      levels[i] = S::splat(book_.letters[i] + static_cast<float>(trial_.shift));
    const Ints blank = Ints{} + (trial_.shift != 0 ? GroupFit::kShifted : 0);
    Ints codewords[2] = {blank, blank};
    TILEQ_UNROLL
    for (int j = 0; j < kOctetWeights; ++j) {
      Floats level = levels[0];
      TILEQ_UNROLL
      for (int i = 1; i < SingleCodes::kLevels; ++i) {
        const auto is_above = x[j] > (levels[i - 1] + levels[i]) * 0.5F;
        level = is_above ? levels[i] : level;
        codewords[j / 4] += is_above ? Ints{} + (1 << j % 4 * 4) : Ints{};
      }
      out.levels[j] = level;
    }
    out.codewords[0] = codewords[0];
    out.codewords[1] = codewords[1];
  }

  TILEQ_INLINE void try_shift(const Floats* x, const Floats* w, Octet& best) const {
    Octet other;
    round(x, w, book_.octet_shift, other);
    Floats gain{};
    for (int j = 0; j < kOctetWeights; ++j)
      gain +=
          w[j] * (other.levels[j] - best.levels[j]) * (2 * x[j] - other.levels[j] - best.levels[j]);
    for (int j = 0; j < kOctetWeights; ++j)
      best.levels[j] = gain > 0.0F ? other.levels[j] : best.levels[j];
    for (int i = 0; i * book_.weights < kOctetWeights; ++i)
      best.codewords[i] = gain > 0.0F ? other.codewords[i] : best.codewords[i];
  }

  TILEQ_INLINE Ints nearest(const Floats* x, const Floats* w) const {
    if (const auto* table = std::get_if<NibbleTable>(&book_.index)) {
      if (book_.weights == 2) return Nearest<S>::template in<2>(*table, book_, x, w);
      return book_.weights == 4 ? Nearest<S>::template in<4>(*table, book_, x, w)
                                : Nearest<S>::template in<8>(*table, book_, x, w);
    }
    const std::span<const int> rows(live_.data(), live_count_);
    if (const auto* orthants = std::get_if<CodewordOrthants>(&book_.index))
      return NearestSeed<S>::in(*orthants, x, w, rows);
    if (const auto* grids = std::get_if<std::vector<CodewordGrid>>(&book_.index))
      return NearestSeed<S>::in((*grids)[trial_.grid], x, w, rows);
    return Nearest<S>::in(EvenFours{}, book_, x, w);
  }

  // As decode_codeword does.
  TILEQ_INLINE void expand(Ints codeword, Floats* levels) const {
    if (!book_.is_trellis) {
      const int bits = 16 / book_.weights;
      for (int j = 0; j < book_.weights; ++j) {
        const Ints digit = codeword >> (j * bits) & ((1 << bits) - 1);
        levels[j] = S::look_up_floats(book_.letters.data(), digit);
      }
      return;
    }
    Ints state = codeword + int{Trellis::kSeedOffset};
    for (int j = 0; j < book_.weights; ++j) {
      state = S::multiply(state, Ints{} + static_cast<int32_t>(Trellis::kMultiplier));
      const Ints sum = S::multiply(state & int{Trellis::kMask}, Ints{} + 0x01010101) >> 24 & 255;
      levels[j] = S::to_floats(sum - Trellis::kMiddle);
      if (book_.signs != Signs::kNone) levels[j] = S::abs(levels[j]);
    }
  }

  const GroupTask& task_;
  const Book& book_;
  const Trial& trial_;
  int lane_;
  std::array<int, S::kLanes> live_{};  // The rows that have not been given up.
  int live_count_ = 0;
};

template <class S>
void try_codewords(const GroupTask& task, const Trial& trial, GroupFit& best) {
  for (int lane = 0; lane < task.rows; lane += S::kLanes) LaneTrial<S>(task, trial, lane).run(best);
}

}  // namespace tileq::search
