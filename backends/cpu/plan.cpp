#include "backends/cpu/plan.h"

#include "backends/cpu/kernels/kernels.h"

namespace tileq::cpu {
namespace {

// Where folding starts to repay its unpacking, on Zen 4 with IQ4_K at 4096 x 4096.
int64_t least_tokens_to_fold(Isa isa) { return isa == Isa::kAvx2 ? 12 : 16; }

// Folding and its coarser activations add about as much KL divergence as 6-bit weights do. It is
// spent where ik_llama.cpp spends it, so that no type is less accurate here than there.
bool folds_by_default(const PanelLayout& layout) {
  return layout.has_integer_scales() && (layout.has_table || layout.code_bits < 4);
}

}  // namespace

std::string_view method_name(Method method) {
  constexpr std::array<std::string_view, 3> kNames = {"float", "direct", "folded"};
  return kNames.at(static_cast<size_t>(method));
}

Plan choose_plan(const Format& format, Isa isa, Precision precision, int64_t tokens,
                 std::optional<Method> forced) {
  if (!format.is_coded()) return {};
  const PanelLayout layout = PanelLayout::of(format.coding);
  const bool folds = folds_by_default(layout) && tokens >= least_tokens_to_fold(isa);
  const Method fast = folds ? Method::kFolded : Method::kDirect;
  const Method wanted = forced.value_or(precision == Precision::kExact ? Method::kFloat : fast);
  if (wanted == Method::kFloat) return {};

  const bool split_sums = isa == Isa::kAvx2;
  const int offset = Levels::offset_of(format.coding);
  if (wanted == Method::kDirect || !can_fold(layout)) {
    const int chain = direct_chain_weights(layout, split_sums);
    return {Method::kDirect,
            {kUnitWeights, chain, offset, split_sums && needs_guard(layout, chain),
             layout.has_minimums}};
  }
  if (split_sums) {
    return {
        Method::kFolded,
        {kSplitTileScaleWeights, kSplitTileChain, offset, needs_guard(layout, kSplitTileChain)}};
  }
  return {Method::kFolded, {kSpanWeights, kSpanWeights, kTileOffset}};
}

}  // namespace tileq::cpu
