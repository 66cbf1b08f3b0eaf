#pragma once

#include <cstdint>

namespace tileq::cuda {

// Registers that are loaded and stored together.
template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t at[kCount];
};

// A kernel with kFetchesEarly calls await_earlier_launch itself. For others, it comes before run().
template <class Code>
inline constexpr bool kAwaitsByItself = requires {
  Code::kFetchesEarly;
};

}  // namespace tileq::cuda
