#include "quants/search/rounding.h"

#include <cmath>

#include "base/half.h"

namespace tileq::search {
namespace {

bool uses_cells(const Coding& coding) { return coding.has_table() || coding.level_step() != 1; }

}  // namespace

Rounding::Rounding(const Coding& coding, int first_code, int last_code)
    : stretch(uses_cells(coding) && coding.largest_level() < 16 ? 8 : 1),
      lowest(static_cast<float>(stretch * coding.level(first_code))),
      highest(static_cast<float>(stretch * coding.level(last_code))) {
  const auto level = [&](int code) { return stretch * coding.level(code); };
  const auto gap = [&](int code) { return level(code + 1) - level(code); };
  if (!uses_cells(coding)) return;

  cells = 32;
  for (int code = 0; code < coding.last_code(); ++code) {
    while (cells < kMaxCells && gap(code) > 0 && gap(code) < 256 / cells) cells *= 2;
  }
  cells_per_level = static_cast<float>(cells) / 256;
  const auto half_gap = [&](int code) {
    return static_cast<float>(gap(code)) / 2 * cells_per_level;
  };
  const auto midpoint = [&](int code) {
    return static_cast<float>(level(code)) * cells_per_level + half_gap(code);
  };
  const auto lower_code = [&](float value) {
    int code = first_code;
    while (code + 1 < coding.last_code() && 2 * value > midpoint(code) + midpoint(code + 1)) ++code;
    return code;
  };
  const auto entry = [&](int code) {
    return to_bfloat(midpoint(code)).bits << 16 | to_bfloat(half_gap(code)).bits;
  };
  for (int cell = -cells / 2; cell < cells / 2; ++cell) {
    const int at = cell & (cells - 1);
    lower_codes[at] = lower_code(static_cast<float>(cell));
    gaps[at] = entry(lower_codes[at]);
    shared_gaps[at] = entry(lower_code(static_cast<float>(cell) -
                                       static_cast<float>(coding.shift()) * cells_per_level / 2));
  }
}

}  // namespace tileq::search
