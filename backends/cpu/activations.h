// Activations as the kernels read them: rounded to int8, with what the integer kernels need beside
// them, or as floats.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "backends/cpu/panel.h"

namespace tileq::cpu {

// A chain is the series of products that is summed before any scale is applied.
struct ActivationSpec {
  int scale_weights =
      0;  // How many activations share a scale: 32 to 256, or 0 if they stay floats.
  int chain_weights = 0;  // 8 to scale_weights.
  int offset = 0;         // What the weights' bytes exceed their levels by.
  bool guarded = false;   // See needs_guard.
  int sum_weights = 0;    // How many share a minimum, if there are any.
  bool biased = false;    // Sums start from kSumBias.
  float weight_step = 0;  // See BlockPowers.
  float peak_crest = 0;   // Unless 0, see FloatKernels::take_peaks.
  int bfloat_parts = 0;   // Of floats, unless they stay fp32: see kernels/bfloats.h.

  bool operator==(const ActivationSpec&) const = default;
};

// An int32 sum that starts from these bits, and moves by less than 2^22, reads as the float
// kBias + sum. A multiply-add that takes the bias off again then converts and scales it at once.
inline constexpr float kBias = 0x1.8p23F;
inline constexpr int32_t kSumBias = std::bit_cast<int32_t>(kBias);
static_assert(kSpanWeights * 128 * 127 < 1 << 22);

// One span of one token. A short span's tail is never read.
struct alignas(64) ActivationSpan {
  std::array<int8_t, kSpanWeights> values;  // Within +-127.
  std::array<float, kSpanSlices> scales;
  // What each chain's sum starts from, to cancel the weights' offset: -offset * (sum of its
  // values). Where sums are split, it is two 16-bit halves, like them.
  std::array<int32_t, kSpanWeights / 8> starts;
  // Of the activations that meet each minimum, scaled.
  std::array<float, kMaxSpanGroups> sums;
};

// The same for the float kernels. The padding spreads a batch's over all the sets of a cache.
inline constexpr int64_t kFloatSpanStride = kSpanWeights + 16;
struct alignas(64) FloatSpan {
  std::array<float, kFloatSpanStride> values;
};

// An activation that is multiplied as a float. Its last 8 bits give way to its column in the span.
class Outlier {
 public:
  Outlier() = default;
  Outlier(float value, int column)
      : bits_((std::bit_cast<uint32_t>(value) & ~kColumnMask) | static_cast<uint32_t>(column)) {}

  float value() const { return std::bit_cast<float>(bits_ & ~kColumnMask); }
  int column() const { return static_cast<int>(bits_ & kColumnMask); }

 private:
  static constexpr uint32_t kColumnMask = kSpanWeights - 1;
  uint32_t bits_;
};

// Those of one span of one token. Copies of zero pad them to whole batches, so that the loop over
// them nearly always runs once, and is predicted.
struct OutlierList {
  static constexpr int kBatch = 2;

  void add(float value, int column) {
    items[count++] = Outlier(value, column);
    steps |= uint64_t{1} << (column / kStepWeights);
  }

  uint64_t steps;  // A bit for each step of the span that has any.
  int count;
  std::array<Outlier, kSpanWeights + kBatch - 1> items;
};

// AVX2 sums a chain in two 16-bit halves, each of which takes half of its products. Narrow levels
// cannot overflow those. For wide ones the activations' scale is raised where they could: see
// kernels/quantize.h.
constexpr bool needs_guard(const PanelLayout& layout, int chain_weights) {
  return chain_weights / 2 * layout.largest_level * 127 > 32767;
}

// The direct kernel's chain: a whole group where that is safe. Real levels have to be rounded
// anyway, and with split sums they are rounded to 7 bits, so that a guard can make it safe.
constexpr int direct_chain_weights(const PanelLayout& layout, bool split_sums) {
  if (layout.has_real_levels()) return kSliceWeights;
  if (!split_sums || !needs_guard(layout, layout.group_weights)) return layout.group_weights;
  return needs_guard(layout, 16) ? 8 : 16;
}

}  // namespace tileq::cpu
