// Compiles the unpackers for each layout that occurs in the list of formats.
#pragma once

#include "backends/cpu/kernels/direct.h"
#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/tile_fill.h"
#include "backends/cpu/kernels/unpacker.h"

namespace tileq::cpu {

// S multiplies, and T fills tiles.
template <class S, class T, PanelLayout kLayout>
Unpackers unpackers_of() {
  constexpr int kTokens = kDirectTokens<S, kLayout>;
  Unpackers result{multiply_direct<S, kLayout, kTokens>,
                   kTokens,
                   one_token_distance<S>(kLayout),
                   nullptr,
                   nullptr,
                   unpack_to_floats<T, kLayout>,
                   unpack_step_to_floats<T, kLayout>};
  if constexpr (can_copy(kLayout, S::kSplitSums)) result.copy = copy_values<T, kLayout>;
  if constexpr (can_fold(kLayout, S::kSplitSums)) {
    if constexpr (S::kSplitSums) {
      result.fold = fold_into_multipliers<T, kLayout>;
    } else if constexpr (kLayout.has_uniform_groups()) {
      result.fold = copy_groups<T, kLayout>;
    } else if constexpr (kLayout.folds_exactly) {
      result.fold = fold_exactly<T, kLayout>;
    } else if constexpr (kLayout.has_minimums) {
      result.fold = fold_with_minimums<T, kLayout>;
    } else {
      result.fold = fold_into_values<T, kLayout>;
    }
  }
  return result;
}

template <class S, class T, bool kTablesOnly = false, size_t kIndex = 0>
Unpackers find_unpackers(const PanelLayout& layout) {
  if constexpr (kIndex == kKernelFormats.size()) {
    return {};
  } else {
    constexpr PanelLayout kLayout = PanelLayout::of(kKernelFormats[kIndex].coding);
    if constexpr (kKernelFormats[kIndex].is_coded() && (kLayout.looks_up() || !kTablesOnly)) {
      // Unpacking a trellis takes dot products, which are S's.
      using Filler = std::conditional_t<kLayout.has_codewords() && !kLayout.has_book, S, T>;
      if (layout == kLayout) return unpackers_of<S, Filler, kLayout>();
    }
    return find_unpackers<S, T, kTablesOnly, kIndex + 1>(layout);
  }
}

}  // namespace tileq::cpu
