#include "backends/cpu/plan.h"

#include "backends/cpu/kernels/kernels.h"

namespace tileq::cpu {
namespace {

// Where folding starts to repay its unpacking, on Zen 4 with IQ4_K at 4096 x 4096.
int64_t least_tokens_to_fold(Isa isa) { return isa == Isa::kAvx2 ? 12 : 16; }

}  // namespace

Plan choose_plan(const Format& format, Isa isa, Precision precision, int64_t tokens,
                 std::optional<Method> forced) {
  if (!format.is_coded()) return {};
  const PanelLayout layout = PanelLayout::of(format.coding);
  const bool folds = folds_by_default(format.coding) && tokens >= least_tokens_to_fold(isa);
  const Method fast = folds ? Method::kFolded : Method::kDirect;
  const Method wanted = forced.value_or(precision == Precision::kExact ? Method::kFloat : fast);
  if (wanted == Method::kFloat) return {};

  const bool split_sums = isa == Isa::kAvx2;
  const int offset = Levels::offset_of(format.coding);
  if (wanted == Method::kDirect || !can_fold(layout, split_sums)) {
    const int chain = direct_chain_weights(layout, split_sums);
    const int sum_weights = format.coding.has_zeros ? format.coding.scale_weights
                            : layout.has_minimums   ? kUnitWeights
                                                    : 0;
    return {Method::kDirect,
            {kUnitWeights, chain, offset, split_sums && needs_guard(layout, chain), sum_weights}};
  }
  if (layout.has_uniform_runs()) {
    const int piece = run_piece_weights(format.coding);
    return {Method::kFolded, {piece, piece, offset}};
  }
  if (split_sums) {
    return {
        Method::kFolded,
        {kSplitTileScaleWeights, kSplitTileChain, offset, needs_guard(layout, kSplitTileChain)}};
  }
  return {Method::kFolded, {kSpanWeights, kSpanWeights, kTileOffset}};
}

}  // namespace tileq::cpu
