// Compiles a kernel for each layout that occurs in the list of formats. Each family of kernels has
// a source file of its own, so that they compile side by side.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/codewords.h"
#include "quants/format_list.h"

namespace tileq::cuda::TILEQ_TARGET {

// Kernels are named by the GGUF id of the first format with their layout.
template <uint32_t kGgufId>
struct LayoutOf {
  static constexpr Layout kLayout = [] {
    for (const Format& format : kKernelFormats) {
      if (format.gguf_id == kGgufId) return Layout::of(format);
    }
    return Layout{};
  }();

  // Device code can use a constant's value, but not its address.
  static constexpr Layout layout() {
    constexpr Layout kCopy = kLayout;
    return kCopy;
  }
};

// Whether no earlier one of kKernelFormats has the same layout.
inline constexpr auto kIsFirstOfItsLayout = [] {
  std::array<Layout, kKernelFormats.size()> layouts{};
  std::array<bool, kKernelFormats.size()> is_first{};
  for (size_t i = 0; i < layouts.size(); ++i) {
    layouts[i] = Layout::of(kKernelFormats[i]);
    is_first[i] = std::count(layouts.begin(), layouts.begin() + i, layouts[i]) == 0;
  }
  return is_first;
}();

template <size_t kIndex>
using LayoutAt = LayoutOf<kKernelFormats[kIndex].gguf_id>;

// Family::Code<L> is the kernel for layout L, if Family::serves it.
template <class Family, class Arguments, bool kWithCodewords = true, size_t kIndex = 0>
Kernel<Arguments> find_own_kernel(const Layout& layout) {
  if constexpr (kIndex == kKernelFormats.size()) {
    return {};
  } else {
    using L = LayoutAt<kIndex>;
    if constexpr (Family::serves(L::layout()) && kIsFirstOfItsLayout[kIndex] &&
                  (kWithCodewords || !L::layout().has_codewords())) {
      if (layout == L::layout()) return kernel_of<typename Family::template Code<L>>();
    }
    return find_own_kernel<Family, Arguments, kWithCodewords, kIndex + 1>(layout);
  }
}

// AnyCodewords, of every layout of codewords from kIndex on, after those that were Found.
template <size_t kIndex = 0, class... Found>
constexpr auto gather_codewords() {
  if constexpr (kIndex == kKernelFormats.size()) {
    return AnyCodewords<Found...>{};
  } else if constexpr (kIsFirstOfItsLayout[kIndex] && LayoutAt<kIndex>::layout().has_codewords()) {
    return gather_codewords<kIndex + 1, Found..., LayoutAt<kIndex>>();
  } else {
    return gather_codewords<kIndex + 1, Found...>();
  }
}
using AllCodewords = decltype(gather_codewords());

// The same, but all codewords have one kernel. Family::serves all of them or none.
template <class Family, class Arguments>
Kernel<Arguments> find_kernel(const Layout& layout) {
  if constexpr (AllCodewords::are_served_by<Family>()) {
    if (layout.has_codewords()) return kernel_of<typename Family::template Code<AllCodewords>>();
  }
  return find_own_kernel<Family, Arguments, false>(layout);
}

Kernel<MatmulArguments> gemv_kernel(const Layout& layout);
Kernel<MatmulArguments> direct_kernel(const Layout& layout, bool few);
Kernel<MatmulArguments> folded_kernel(const Layout& layout);
Kernel<MatmulArguments> half_kernel(const Layout& layout, bool few);

}  // namespace tileq::cuda::TILEQ_TARGET
