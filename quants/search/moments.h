// The inner loop of the scale search: round 16 groups at once, one in each lane, and sum what is
// needed to know the error at any scale.
#pragma once

#include <array>
#include <cstdint>

#include "base/cpu.h"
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
  std::array<float, kCells> levels{};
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

// Every instruction set gives the same bits.
using MeasureMoments = Moments (*)(std::span<const Column> columns, const Rounding& rounding,
                                   const Lanes& inverse, const Lanes& bias);

MeasureMoments moments_kernel(Isa isa);

extern const MeasureMoments kAvx2Moments;
extern const MeasureMoments kAvx512Moments;

}  // namespace tileq::search
