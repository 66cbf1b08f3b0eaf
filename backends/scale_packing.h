// Two ways in which every backend packs integer scales more tightly than a byte each, so that a
// matrix stays within a few percent of its size in the file.
#pragma once

#include "quants/coding.h"

namespace tileq {

// The codes of scales, and any minimums, are kept two to a byte.
constexpr bool has_nibble_scales(const Coding& coding) {
  const IntegerScales scales = coding.integer_scales();
  return scales.group_weights == 16 && scales.count <= 16 && scales.step == 1 &&
         coding.get<IntegerMinimums>().largest < 16;
}

// The scales are odd, so a shift is kept in the lowest bit. It pays only for narrow codes.
constexpr bool has_shifts_in_scales(const Coding& coding) {
  const IntegerScales scales = coding.integer_scales();
  return coding.has<GroupShift>() && scales.step == 2 && scales.first % 2 != 0 &&
         coding.code_bits() < 4;
}

}  // namespace tileq
