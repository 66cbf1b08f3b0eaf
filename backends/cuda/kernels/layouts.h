// Compiles a kernel for each layout that occurs in the list of formats. Each family of kernels has
// a source file of its own, so that they compile side by side.
#pragma once

#include <algorithm>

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

constexpr bool is_first_of_its_layout(size_t index) {
  return std::none_of(kKernelFormats.begin(), kKernelFormats.begin() + index,
                      [&](const Format& earlier) {
                        return Layout::of(earlier) == Layout::of(kKernelFormats[index]);
                      });
}

// Family::Code<L> is the kernel for layout L, if Family::serves it.
template <class Family, class Arguments, size_t kIndex = 0>
Kernel<Arguments> find_kernel(const Layout& layout) {
  if constexpr (kIndex == kKernelFormats.size()) {
    return {};
  } else {
    using L = LayoutOf<kKernelFormats[kIndex].gguf_id>;
    if constexpr (Family::serves(L::layout()) && is_first_of_its_layout(kIndex)) {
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
