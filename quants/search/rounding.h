#pragma once

#include <array>
#include <cstdint>

#include "quants/coding.h"

namespace tileq::search {

// How to find the nearest level. A table is cut into cells so narrow that each has at most one
// midpoint between levels, and values are then counted in cells.
struct Rounding {
  static constexpr int kMaxCells = 128;

  Rounding(const Coding& coding, int first_code, int last_code);

  // Levels are taken as this many times their size, where neighbours would otherwise share a cell.
  // Only Kernels::round allows for it.
  int stretch;
  float lowest;
  float highest;
  int cells = 0;  // 32, 64 or 128, or none for levels that are consecutive.
  float cells_per_level = 1;

  // The entry for cell i is at i modulo `cells`.
  using Table = std::array<int32_t, kMaxCells>;
  alignas(64) Table gaps{};  // Two bf16 numbers: the nearest midpoint, above half of its gap.
  Table lower_codes{};       // The code below that midpoint.
  // Gaps that suit a value and the same less the shift. For a rare value they overstate the error.
  Table shared_gaps{};
};

}  // namespace tileq::search
