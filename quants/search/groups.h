// The search within groups. A group is modelled as x = scale * (level + shift) - minimum, and an
// error is the weighted squared error less that of all zeros, so it is negative when it helps.
#pragma once

#include <span>

#include "quants/search/kernels.h"

namespace tileq::search {

// What stays the same for a whole tensor.
struct Settings {
  Coding coding;
  Rounding rounding;
  Kernels kernels;
  int free_reach;      // Candidates on each side of the first guess, for float scales...
  int integer_reach;   // ...and for stored integer ones.
  int unit_trials;     // Candidates for the scale above them.
  int feedback_reach;  // For stored scales of either kind, under error feedback.

  // The nearest scale or minimum that the format can hold.
  float storable(float scale) const;
};

// The best scale and minimum that are free to be any float.
struct FreeFit {
  Lanes scale{};
  Lanes minimum{};
  Lanes error{};
};

// The best stored integers. With the codes fixed and the unit changed to u, the error would be
// u u square - 2 u cross + constant.
struct IntegerFit {
  Lanes scale_code{};
  Lanes minimum{};
  Lanes shifted{};
  Lanes error{};
  Lanes square{};
  Lanes cross{};

  void store(int lane, int group, Terms& terms) const {
    terms.scale_codes[group] = static_cast<uint8_t>(scale_code[lane]);
    terms.minimums[group] = static_cast<uint8_t>(minimum[lane]);
    terms.shifted[group] = static_cast<uint8_t>(shifted[lane]);
  }
};

// Up to 16 consecutive groups of a row, one in each lane.
class Groups {
 public:
  // `w` is the say of each of `x` in the error. Lanes beyond them hold zeros.
  void load(const Settings& settings, std::span<const float> x, std::span<const float> w);

  // Tables are lopsided, so each group has two fits, with its largest weight at either end.
  void fit_freely();
  const FreeFit& best_free_fit(int lane) const {
    return free_[1].error[lane] < free_[0].error[lane] ? free_[1] : free_[0];
  }

  // Searches the integers near the free fits, as multiples of each lane's units. With `pulls`, they
  // are judged under error feedback, and the fit has no square or cross.
  IntegerFit fit_integers(const Lanes& unit, const Lanes& minimum_unit,
                          const GroupPulls* pulls = nullptr) const;
  // The same for fp16 scales and minimums.
  FreeFit fit_halves(const GroupPulls& pulls) const;

  Rounded round_in_turn(const GroupPulls& pulls, const Lanes& scale, const Lanes& minimum,
                        const Lanes& shifted) const;

 private:
  Moments measure(const Lanes& scale, const Lanes& minimum, float shift) const;
  FreeFit fit_scale(float end_level) const;
  FreeFit fit_scale_and_minimum() const;
  void try_integers(const Lanes& unit, const Lanes& minimum_unit, const GroupPulls* pulls,
                    IntegerFit trial, IntegerFit& best) const;
  std::span<const FreeFit> free_fits() const {
    return std::span(free_).first(settings_->coding.has_minimums() ? 1 : 2);
  }

  const Settings* settings_ = nullptr;
  std::array<Column, kMaxGroupWeights> columns_;
  Lanes w_sum_;
  Lanes wx_sum_;
  Lanes smallest_;
  Lanes largest_;
  std::array<FreeFit, 2> free_;
};

}  // namespace tileq::search
