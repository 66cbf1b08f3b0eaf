// The search within groups, 16 at once and one in each lane. A group is modelled as
// x = scale * (level + shift) - minimum.
#pragma once

#include <array>
#include <cstring>
#include <span>

#include "base/cpu.h"
#include "quants/feedback.h"
#include "quants/format.h"
#include "quants/search/rounding.h"

namespace tileq::search {

inline constexpr int kGroupLanes = 16;
inline constexpr int kMaxGroupWeights = 32;

struct alignas(64) Lanes : std::array<float, kGroupLanes> {};
// Entry j is about weight j of every group.
using Columns = std::array<Lanes, kMaxGroupWeights>;

// The best scale and minimum that are free to be any float. The error is the weighted squared error
// less that of all zeros.
struct FreeFit {
  Lanes scale{};
  Lanes minimum{};
  Lanes error{};
};

struct Groups {
  Columns x;
  Columns w;  // The say of each in the error.
  // Tables are lopsided, so without minimums there are two, with the largest weight at either end.
  std::array<FreeFit, 2> free;

  const FreeFit& best_free_fit(int lane) const {
    return free[1].error[lane] < free[0].error[lane] ? free[1] : free[0];
  }
};

// The best stored integers, and their weighted squared error. With the codes fixed, and the block
// scale changed by c, that would change by c (c square - 2 slope).
struct IntegerFit {
  Lanes scale_code;
  Lanes minimum;
  Lanes shifted;
  Lanes error;
  Lanes square;
  Lanes slope;

  void store(int lane, int group, Terms& terms) const {
    terms.scale_codes[group] = static_cast<uint8_t>(scale_code[lane]);
    terms.minimums[group] = static_cast<uint8_t>(minimum[lane]);
    terms.shifted[group] = static_cast<uint8_t>(shifted[lane]);
  }
};

// Weights as scale * level + offset.
struct Line {
  Lanes scale{};
  Lanes offset{};

  void set(int lane, const Coding& coding, const Terms& terms, int group) {
    scale[lane] = terms.scale * coding.group_scale(terms, group);
    offset[lane] = scale[lane] * static_cast<float>(coding.shift() * terms.shifted[group]) -
                   coding.minimum(terms, group);
  }
};

struct Rounded {
  alignas(64)
      std::array<std::array<int32_t, kGroupLanes>, kMaxGroupWeights / 4> codes;  // Four to a lane.
  Columns misses;  // What each x exceeds its rounded value by.
  Lanes error;     // Weighted, and as any feedback leaves it.
  Lanes plain_error;
  Lanes squares;  // Of x.

  void copy_codes(int lane, int count, uint8_t* to) const {
    for (int j = 0; j < count; j += 4) std::memcpy(to + j, &codes[j / 4][lane], 4);
  }
};

// Feedback::factor within one group, as [j][k].
using GroupFactor = std::array<std::array<float, kMaxGroupWeights>, kMaxGroupWeights>;

struct Settings;
struct GroupTask;
struct Trial;
struct GroupFit;

// Every instruction set gives the same bits. Where `factor` is not null, weights are rounded in
// turn under error feedback.
struct Kernels {
  // Deals up to 16 consecutive groups into lanes, and zeros into the rest.
  void (*deal)(std::span<const float> values, int group_weights, Columns& out);
  void (*fit_freely)(const Settings& settings, Groups& groups);
  // Searches near the free fits, in multiples of each lane's block scales. With `factor` it finds
  // no square or slope.
  void (*fit_integers)(const Settings& settings, const Groups& groups, const GroupFactor* factor,
                       const Lanes& block_scale, const Lanes& block_minimum, IntegerFit& out);
  void (*round)(const Settings& settings, const Groups& groups, const GroupFactor* factor,
                const Line& line, Rounded& out);
  // out[j] = sum over k of errors[k] * panel[k][j], for one panel of Feedback::factor.
  void (*feed_back)(std::span<const Lanes> errors, const float* panel, Lanes* out);
  // Keeps the trial in `best`, for the rows where it errs less. See codewords/trial.h.
  void (*try_codewords)(const GroupTask& task, const Trial& trial, GroupFit& best);
};

// For a Rounding of that many cells. Each instruction set that the table names for the search
// defines its own, in kernels_NAME.cpp.
template <Isa kIsa>
Kernels kernels_of(int cells);

// What stays the same for a whole tensor.
struct Settings {
  static constexpr int kMostSizeBins = 256;

  Settings(const Format& format, int effort, Isa isa);

  // The nearest scale or minimum that the format can hold.
  float storable(float scale) const;

  Coding coding;
  // The coding's parts, where the kernels can read them without a branch.
  IntegerScales scales;
  int first_scale_code;
  int last_code;
  int zero_code;
  int largest_level;
  int shift;
  int largest_minimum;

  Rounding rounding;
  Kernels kernels;
  float step;              // The distance between candidates, in levels at the outermost weight.
  int free_reach = 0;      // Candidates on each side of the first guess, for float scales...
  int integer_reach = 0;   // ...for stored integer ones...
  int feedback_reach;      // ...and for stored ones under error feedback.
  int block_scale_trials;  // Candidates for the scale above the groups.
  int power_trials;        // Candidates for a scale that is a power of two.
  int e4m3_reach;          // Candidates below the first guess, for a scale that is an 8-bit float.
  int size_bins;           // Candidates for a scale that several groups share.
  int codeword_trials;     // Candidates for the scale of a group of codewords.
};

// Whether a scale is a float of one byte. Those are so few that the search just tries some.
constexpr bool has_byte_scales(const Coding& coding) {
  return coding.has<PowerScales>() || coding.has<E4m3Scales>();
}

constexpr bool needs_free_fits(const Coding& coding) {
  return !has_byte_scales(coding) && !coding.has<FloatScales>();
}

// Each group's best byte scale.
FreeFit fit_byte_scales(const Settings& settings, const Groups& groups, const GroupFactor* factor);

// Sums over the weights that were encoded.
struct ErrorSums {
  double squared_error = 0;
  double squared_weights = 0;

  ErrorSums& operator+=(const ErrorSums& other) {
    squared_error += other.squared_error;
    squared_weights += other.squared_weights;
    return *this;
  }
};

}  // namespace tileq::search
