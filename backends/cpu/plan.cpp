#include "backends/cpu/plan.h"

#include <cmath>

#include "backends/cpu/kernels/kernels.h"

namespace tileq::cpu {
namespace {

// Folding that rounds nothing is cheap.
int64_t too_few_to_fold(const PanelLayout& layout, bool split_sums) {
  return (split_sums && layout.has_integer_scales()) || layout.folds_exactly ? 4
                                                                             : few_tokens(layout);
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

}  // namespace

Plan choose_plan(const Format& format, Isa isa, Precision precision, int64_t tokens,
                 std::optional<Method> forced) {
  if (!format.is_coded()) return {};
  const KernelTraits traits = kernels_for(isa).traits;
  const bool split_sums = traits.split_sums;
  const PanelLayout layout = PanelLayout::of(format.coding);
  const bool folds =
      folds_by_default(format.coding) && tokens > too_few_to_fold(layout, split_sums);
  const Method fast = folds ? Method::kFolded : Method::kDirect;
  const Method wanted = forced.value_or(precision == Precision::kExact ? Method::kFloat : fast);
  if (wanted == Method::kFloat) return {};

  const bool biased = !split_sums && traits.is_vector;
  const int flip = traits.signed_dots ? 128 : 0;  // See kFlip.
  const int offset = Levels::offset_of(format.coding) - (layout.has_wide_values() ? flip : 0);
  const int minimum_weights = layout.has_minimums ? layout.group_weights : 0;
  if (wanted == Method::kDirect || !can_fold(layout, split_sums)) {
    const int chain = direct_chain_weights(layout, split_sums);
    const bool guarded = split_sums && needs_guard(layout, chain);
    const int sum_weights = format.coding.has<ZeroPoints>()
                                ? format.coding.get<FloatScales>().weights
                                : minimum_weights;
    const bool tiled =
        traits.is_vector && can_copy(layout, split_sums) && tokens > few_tokens(layout);
    return {Method::kDirect,
            {kSliceWeights, chain, offset, guarded, sum_weights, tiled && biased,
             level_step(format.coding, split_sums)},
            tiled};
  }
  ActivationSpec spec{kSpanWeights, kSpanWeights, kTileOffset - flip};
  if (layout.has_uniform_groups()) {
    spec = {group_piece_weights(format.coding), group_piece_weights(format.coding), offset};
  } else if (split_sums) {
    spec = {kSplitTileScaleWeights, kSplitTileChain, offset, needs_guard(layout, kSplitTileChain)};
  }
  spec.sum_weights = minimum_weights;
  spec.biased = biased;
  spec.weight_step = std::hypot(level_step(format.coding, split_sums),
                                folding_step(format.coding, layout, split_sums));
  return {Method::kFolded, spec, true};
}

}  // namespace tileq::cpu
