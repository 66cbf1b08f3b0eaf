// The inner loops of the search. They round 16 groups at once, one in each lane.
#pragma once

#include <array>
#include <cstdint>

#include "base/cpu.h"
#include "quants/feedback.h"
#include "quants/format.h"

namespace tileq::search {

inline constexpr int kGroupLanes = 16;
inline constexpr int kMaxGroupWeights = 32;
using Lanes = std::array<float, kGroupLanes>;

// Rounds to the nearest level. Midpoints between levels are multiples of one half, so a table with
// a cell for each half unit is exact.
struct Rounding {
  static constexpr int kCells = 512;

  explicit Rounding(const Coding& coding);

  uint8_t code(float value) const {
    return codes[static_cast<int>(std::clamp(value, lowest, highest) * 2 + kCells / 2.0F)];
  }

  bool evenly_spaced;
  float lowest;
  float highest;
  std::array<int8_t, kCells + 3> levels{};  // See gather_bytes.
  std::array<uint8_t, kCells> codes{};
};

// Weight j of every group: its value x, its say w in the error, and their product.
struct Column {
  alignas(64) Lanes x;
  Lanes w;
  Lanes wx;
};

// With q the level nearest to x * inverse + bias: the sums of w q, w q q and w x q.
struct Moments {
  Lanes q;
  Lanes qq;
  Lanes xq;
};

// Feedback::pulls within one group, as [j][k].
using GroupPulls = std::array<std::array<float, kMaxGroupWeights>, kMaxGroupWeights>;

// Weights rounded to scale * level + offset, and the sum of w times what feedback leaves of their
// errors, squared.
struct Rounded {
  std::array<Lanes, kMaxGroupWeights> levels;
  Lanes cost;
};

// Every instruction set gives the same bits.
struct Kernels {
  Moments (*measure)(std::span<const Column> columns, const Rounding& rounding,
                     const Lanes& inverse, const Lanes& bias);
  void (*round_in_turn)(std::span<const Column> columns, const Rounding& rounding,
                        const GroupPulls& pulls, const Lanes& scale, const Lanes& offset,
                        Rounded& out);
  // out[j] = sum over k of errors[k] * panel[k][j], for one panel of Feedback::pulls.
  void (*pull)(std::span<const Lanes> errors, const float* panel, Lanes* out);
};

Kernels kernels_for(Isa isa);

extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

}  // namespace tileq::search
