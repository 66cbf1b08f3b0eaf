// Compiles a kernel for each layout that occurs in the list of formats. Each family of kernels has
// a source file of its own, so that they compile side by side.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cuda/kernels/simt.h"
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
    is_first[i] = !kKernelFormats[i].coding.has_codewords() &&
                  std::count(layouts.begin(), layouts.begin() + i, layouts[i]) == 0;
  }
  return is_first;
}();

// Family::Code<L> is the kernel for layout L, if Family::serves it.
template <class Family, class Arguments, size_t kIndex = 0>
Kernel<Arguments> find_kernel(const Layout& layout) {
  if constexpr (kIndex == kKernelFormats.size()) {
    return {};
  } else {
    using L = LayoutOf<kKernelFormats[kIndex].gguf_id>;
    if constexpr (Family::serves(L::layout()) && kIsFirstOfItsLayout[kIndex]) {
      if (layout == L::layout()) return kernel_of<typename Family::template Code<L>>();
    }
    return find_kernel<Family, Arguments, kIndex + 1>(layout);
  }
}

Kernel<MatmulArguments> gemv_kernel(const Layout& layout);
Kernel<MatmulArguments> direct_kernel(const Layout& layout, bool few);
Kernel<MatmulArguments> folded_kernel(const Layout& layout);
Kernel<MatmulArguments> half_kernel(const Layout& layout, bool few);

}  // namespace tileq::cuda::TILEQ_TARGET
