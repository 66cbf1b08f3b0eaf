#include "backends/cpu/plan.h"

#include <cmath>

#include "backends/cpu/kernels/kernels.h"

namespace tileq::cpu {
namespace {

// Up to this many tokens, a prototype's VNNI kept up with AMX on Emerald Rapids.
constexpr int64_t kFewForMatrixUnit = 16;
// Making bf16 of codes takes several times as long as making bytes of them.
constexpr int64_t kFewToDecodeForMatrixUnit = 48;
// Fewer do not repay decoding the columns that their peaks meet.
constexpr int64_t kLeastTokensWithPeaks = 64;

// Folding that rounds nothing is cheap.
int64_t too_few_to_fold(const PanelLayout& layout, bool split_sums) {
  return (split_sums && layout.has_integer_scales()) || layout.folds_exactly ? 4
                                                                             : few_tokens(layout);
}

// The types that not every backend folds are folded once they gain much by it. With split sums,
// those that can be copied to a tile gain nothing.
bool wants_folding(const Coding& coding, const PanelLayout& layout, const KernelTraits& traits,
                   int64_t tokens) {
  const bool split_sums = traits.split_sums;
  if (folds_by_default(coding)) return tokens > too_few_to_fold(layout, split_sums);
  // Groups of one slice gain only by taking in their zero points. A matrix unit needs them as bf16.
  if (layout.has_float_groups()) {
    return coding.has<ZeroPoints>() && tokens > few_tokens(layout) &&
           !(traits.has_matrix_unit && tokens > kFewToDecodeForMatrixUnit);
  }
  return tokens > 2 * few_tokens(layout) && !(split_sums && can_copy(layout, split_sums));
}

// See BlockPowers. Real levels are rounded to integers by every int8 kernel.
float level_step(const Coding& coding, bool split_sums) {
  return coding.has<RealLevels>() ? 1 / Levels::table_scale_of(coding, split_sums) : 0;
}

// With split sums, only float scales are rounded. Otherwise a byte's range is given to the layout's
// bound on the levels, which a table may not reach. See tile_fill.h.
float folding_step(const Coding& coding, const PanelLayout& layout, bool split_sums) {
  if (split_sums) return layout.has_integer_scales() ? 0 : 1.0F / 4095;
  if (layout.folds_exactly || layout.has_uniform_groups()) return 0;
  return static_cast<float>(layout.largest_level) /
         static_cast<float>(127 * coding.largest_level());
}

// The finer the weights, the more of the error is the activations'. Chosen on SmolLM2, whose output
// matrix causes over a quarter of that, and where lower crests gain nothing more.
float peak_crest(const Coding& coding, bool sensitive, int64_t tokens) {
  const double bits = coding.code_bits_per_weight();
  if (tokens < kLeastTokensWithPeaks || bits < 5) return 0;
  return sensitive || bits >= 8 ? 6.0F : bits >= 6 ? 9.0F : 15.0F;
}

Plan direct_plan(const Coding& coding, const KernelTraits& traits, int64_t tokens) {
  const PanelLayout layout = PanelLayout::of(coding);
  const bool split_sums = traits.split_sums;
  const int chain = direct_chain_weights(layout, split_sums);
  const bool tiled =
      traits.is_vector && can_copy(layout, split_sums) && tokens > few_tokens(layout);
  return {Method::kDirect,
          tiled ? Kernel::kTile : Kernel::kRegisters,
          {.scale_weights = kSliceWeights,
           .chain_weights = chain,
           .offset = Levels::offset_of(coding) - (layout.has_wide_values() ? traits.flip() : 0),
           .guarded = split_sums && needs_guard(layout, chain),
           .sum_weights = coding.has<ZeroPoints>() ? coding.get<FloatScales>().weights
                          : layout.has_minimums    ? layout.group_weights
                                                   : 0,
           .biased = tiled && !split_sums,
           .weight_step = level_step(coding, split_sums)}};
}

Plan folded_plan(const Coding& coding, const KernelTraits& traits, int64_t tokens) {
  const PanelLayout layout = PanelLayout::of(coding);
  const bool split_sums = traits.split_sums;
  const int offset = Levels::offset_of(coding) - (layout.has_wide_values() ? traits.flip() : 0);
  ActivationSpec spec{kSpanWeights, kSpanWeights, kTileOffset - traits.flip()};
  if (layout.has_uniform_groups()) {
    spec = {group_piece_weights(coding), group_piece_weights(coding), offset};
  } else if (split_sums) {
    spec = {kSplitTileScaleWeights, kSplitTileChain, offset, needs_guard(layout, kSplitTileChain)};
  }
  if (layout.has_minimums && split_sums) spec.sum_weights = layout.group_weights;
  spec.biased = !split_sums && traits.is_vector;
  spec.weight_step =
      std::hypot(level_step(coding, split_sums), folding_step(coding, layout, split_sums));
  const bool suits_matrix_unit = traits.has_matrix_unit && tokens > kFewForMatrixUnit &&
                                 spec.chain_weights % kMatrixRowBytes == 0;
  return {Method::kFolded, suits_matrix_unit ? Kernel::kMatrixUnit : Kernel::kTile, spec};
}

Plan bfloat_plan(int activation_parts, int weight_parts) {
  return {Method::kFloat, Kernel::kBfloats, {.bfloat_parts = activation_parts}, weight_parts};
}

// Two bf16 parts hold 16 bits of a float. The matrix unit multiplies those faster than vectors
// multiply floats, but it flushes the subnormal weights that powers of two can make.
Plan exact_plan(const Format& format, const KernelTraits& traits) {
  if (!traits.has_matrix_unit || format.coding.has<PowerScales>()) return {};
  const bool fits_one = format.element == Element::kBfloat16 || format.element == Element::kFloat8;
  return bfloat_plan(2, fits_one ? 1 : 2);
}

Plan plan_for_floats(const Format& format, const PlanRequest& request, const KernelTraits& traits,
                     int64_t tokens) {
  // Rows of less than a span take little time anyway, so they keep all their precision.
  if (tokens <= kFewForMatrixUnit || request.columns < kSpanWeights) return {};
  const bool rounds = traits.has_bfloat_dots && format.element == Element::kBfloat16;
  return rounds && !request.sensitive ? bfloat_plan(1, 1) : exact_plan(format, traits);
}

}  // namespace

Plan choose_plan(const Format& format, const PlanRequest& request, int64_t tokens) {
  const KernelTraits traits = kernels_for(request.isa).traits;
  const bool is_exact =
      request.forced ? request.forced == Method::kFloat : request.precision == Precision::kExact;
  if (is_exact || (request.forced && !format.is_coded())) return exact_plan(format, traits);
  if (!format.is_coded()) return plan_for_floats(format, request, traits, tokens);

  const Coding& coding = format.coding;
  const PanelLayout layout = PanelLayout::of(coding);
  const bool folds =
      can_fold(layout, traits.split_sums) &&
      (request.forced ? request.forced == Method::kFolded
                      : !request.sensitive && wants_folding(coding, layout, traits, tokens));
  if (!folds && !request.forced && traits.has_matrix_unit && tokens > kFewToDecodeForMatrixUnit) {
    const Plan plan = request.sensitive ? exact_plan(format, traits) : bfloat_plan(1, 1);
    if (plan.kernel == Kernel::kBfloats) return plan;
  }
  Plan plan = folds ? folded_plan(coding, traits, tokens) : direct_plan(coding, traits, tokens);
  plan.activations.peak_crest = peak_crest(coding, request.sensitive, tokens);
  return plan;
}

}  // namespace tileq::cpu
