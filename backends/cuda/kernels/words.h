#pragma once

#include <cstdint>

namespace tileq::cuda {

// Registers that are loaded and stored together.
template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t at[kCount];
};

}  // namespace tileq::cuda
