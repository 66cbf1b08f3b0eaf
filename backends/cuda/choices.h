// What decides between kernels, beside the shape of a product.
#pragma once

#include <array>
#include <optional>

#include "backends/cuda/layout_list.h"
#include "backends/cuda/matmul_arguments.h"
#include "ggml/backend.h"

namespace tileq::cuda {

// The optional ones. See self_check.h.
struct Paths {
  bool wgmma = false;
  bool dependent_launch = false;
  bool graphs = false;

  bool operator==(const Paths&) const = default;
};

// For one layout. None trades accuracy for speed. These first values come from counting
// instructions, and thresholds.h measures better ones.
struct Thresholds {
  int gemv_tokens = kGemvTokens;  // The most that take gemv: up to 8.
  int gemv_blocks = 1;            // For each multiprocessor.
  bool few_as_halves = false;     // In place of the direct method, up to kFewTokens
  bool many_as_halves = false;    // and above.
  int mma_tokens = 64;            // More than these take wgmma: a multiple of 8, from kFewTokens.

  bool operator==(const Thresholds&) const = default;
};

struct Choices {
  Precision precision = Precision::kFast;
  std::optional<Method> method{};  // Followed wherever the format allows it.
  Paths paths{};
  std::array<Thresholds, kLayoutCount> thresholds{};
  // In a self-check, a small matrix is dealt out like a large one, and no wait is for ever.
  bool is_on_trial = false;

  Thresholds& thresholds_for(const Layout& layout) {
    return thresholds.at(kLayouts.branch_of(layout));
  }
  const Thresholds& thresholds_for(const Layout& layout) const {
    return thresholds.at(kLayouts.branch_of(layout));
  }
};

}  // namespace tileq::cuda
