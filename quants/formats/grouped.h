// The constants of GPTQ, NF4 and FP4. quants/grouped.h has their bytes.
#pragma once

#include <array>
#include <numeric>

#include "quants/grouped.h"

namespace tileq::formats {

// Holds what a RealLevels points to.
class RealTable {
 public:
  constexpr RealTable(const std::array<float, 16>& exact, float scale, float narrow_scale)
      : exact_(exact), scale_(scale), narrow_scale_(narrow_scale) {
    for (size_t i = 0; i < exact.size(); ++i) {
      rounded_[i] = static_cast<int8_t>(exact[i] * scale + (exact[i] < 0 ? -0.5F : 0.5F));
    }
  }

  constexpr RealLevels levels() const { return {exact_, rounded_, scale_, narrow_scale_}; }

 private:
  std::array<float, 16> exact_;
  std::array<int8_t, 16> rounded_{};
  float scale_;
  float narrow_scale_;
};

// bitsandbytes' levels. On Gaussian weights these scales cost 0.49% and 0.98%. Their errors also
// average to nearly zero, or they would add up along a row whose activations are mostly of one
// sign.
inline constexpr RealTable kNf4({-1.0F, -0.6961928009986877F, -0.5250730514526367F,
                                 -0.39491748809814453F, -0.28444138169288635F,
                                 -0.18477343022823334F, -0.09105003625154495F, 0.0F,
                                 0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,
                                 0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                                 0.7229568362236023F, 1.0F},
                                112.07F, 63.325F);
// All but the smallest are twelfths.
inline constexpr RealTable kFp4({0.0F, 1.0F / 192, 2.0F / 3, 1.0F, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F,
                                 0.0F, -1.0F / 192, -2.0F / 3, -1.0F, -1.0F / 3, -0.5F, -1.0F / 6,
                                 -0.25F},
                                120, 60);

inline constexpr std::array kAlphabetBits = {2, 3, 4, 8, 4, 4};
inline constexpr std::array kScaleTypes = {Element::kFloat16, Element::kBfloat16,
                                           Element::kFloat32};

// From the top: 01, the scale's type (2 bits), zero points (1), alphabet (3), group size - 1 (24).
constexpr uint32_t grouped_id(const Grouping& grouping) {
  const auto type = std::ranges::find(kScaleTypes, grouping.scale_type) - kScaleTypes.begin();
  return 1U << 30 | static_cast<uint32_t>(type) << 28 | (grouping.has_zeros ? 1U << 27 : 0) |
         static_cast<uint32_t>(grouping.alphabet) << 24 |
         static_cast<uint32_t>(grouping.group_weights - 1);
}

constexpr Coding grouped_coding(const Grouping& grouping) {
  const Codes codes{kAlphabetBits[static_cast<size_t>(grouping.alphabet)]};
  const FloatScales scales{grouping.scale_type,
                           std::max(std::gcd(grouping.group_weights, kSpanWeights), kSliceWeights)};
  if (grouping.alphabet == Alphabet::kNf4) return {codes, kNf4.levels(), scales};
  if (grouping.alphabet == Alphabet::kFp4) return {codes, kFp4.levels(), scales};
  const UniformLevels levels{.zero_code = 1 << (codes.bits - 1)};
  if (grouping.has_zeros) return {codes, levels, scales, ZeroPoints{}};
  return {codes, levels, scales};
}

Terms read_grouped_terms(const Format& format, const uint8_t* row, int64_t first, int count);

// All but the name.
constexpr Format describe(const Grouping& grouping) {
  const Coding coding = grouped_coding(grouping);
  const int header = element_bytes(grouping.scale_type) + (grouping.has_zeros ? 1 : 0);
  return {{.name = {}, .gguf_id = grouped_id(grouping)},
          Element::kCoded,
          grouping.group_weights,
          header + (grouping.group_weights * coding.code_bits() + 7) / 8,
          coding,
          read_grouped_terms};
}

}  // namespace tileq::formats
