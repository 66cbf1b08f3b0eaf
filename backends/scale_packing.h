// The ways in which every backend packs scales, so that a matrix stays within a few percent of its
// size in the file.
#pragma once

#include <bit>
#include <cstdint>

#include "quants/coding.h"
#include "quants/e4m3.h"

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

// A power of two is kept as the exponent field of a float that is 1 / kPowerUnit times as large.
// Even the least is then a normal float, and a field of 0 is the zero that padding needs.
inline constexpr float kPowerUnit = 0.25F;

constexpr uint8_t power_field(float scale) {
  return static_cast<uint8_t>(std::bit_cast<uint32_t>(scale / kPowerUnit) >> 23);
}

// One of E4m3Scales is kept as its seven bits.
constexpr uint8_t e4m3_field(float scale) { return e4m3_of_size(scale / E4m3Scales::kUnit); }

}  // namespace tileq
