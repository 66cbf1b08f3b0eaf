// The layouts that occur in the list of formats. Kernels have a branch for each.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cuda/layout.h"
#include "quants/format_list.h"

namespace tileq::cuda {

struct LayoutList {
  std::array<Layout, kKernelFormats.size()> all{};
  int count = 0;
  int plain = 0;  // These come first, and those of codewords after them.

  constexpr int branch_of(const Layout& layout) const {
    return static_cast<int>(std::find(all.begin(), all.begin() + count, layout) - all.begin());
  }
};

inline constexpr LayoutList kLayouts = [] {
  LayoutList list;
  for (const bool codewords : {false, true}) {
    list.plain = list.count;
    for (const Format& format : kKernelFormats) {
      const Layout layout = Layout::of(format);
      if (layout.has_codewords() == codewords && list.branch_of(layout) == list.count)
        list.all[list.count++] = layout;
    }
  }
  return list;
}();

inline constexpr int kLayoutCount = kLayouts.count;
inline constexpr int kPlainLayouts = kLayouts.plain;

}  // namespace tileq::cuda
