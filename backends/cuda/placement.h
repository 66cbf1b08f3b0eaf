// Which matrices of a GPU's layers stay in the host's memory.
#pragma once

#include <functional>

#include "backends/cpu/backend.h"

namespace tileq::cuda {

enum class Place {
  kDevice,
  kHost,      // The CPU multiplies by it.
  kStreamed,  // It does so for few tokens. For many, a second copy is sent through the GPU.
};

// So many tokens for each matrix, or for the average expert, make sending it worthwhile. It is
// ik_llama.cpp's figure.
inline constexpr int64_t kLeastStreamedTokens = 32;

struct Placement {
  std::function<Place(const Tensor&)> place{};  // If empty, everything is on the device.
  cpu::Options host{};                          // Its threads also pack the device's weights.

  Place of(const Tensor* matrix) const {
    return matrix != nullptr && place ? place(*matrix) : Place::kDevice;
  }
};

}  // namespace tileq::cuda
