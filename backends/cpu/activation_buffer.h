#pragma once

#include <cstdint>
#include <string_view>

#include "backends/cpu/activations.h"
#include "backends/cpu/kernels/kernels.h"

namespace tileq::cpu {

// The quantized input of a matmul. Span s of token t is at index s * tokens + t, so that a tile
// meets its tokens one after another.
//
// Real models have a few activations hundreds of times the size of their neighbours, which a shared
// scale would round to zero. Such a span gets a second one, of what rounding left behind.
class ActivationBuffer {
 public:
  static int64_t bytes(int64_t spans);
  // It borrows that much memory, aligned to 64 bytes.
  ActivationBuffer(uint8_t* memory, int64_t spans)
      : spans_(reinterpret_cast<ActivationSpan*>(memory)),
        remainders_(spans_ + spans),
        has_remainder_(reinterpret_cast<char*>(remainders_ + spans)) {}

  // Different threads may fill different indices.
  void fill(const Kernels& kernels, const ActivationSpec& spec, const float* x, int count,
            int64_t index) const;

  const ActivationSpan* spans(int64_t index) const { return spans_ + index; }

  // Calls body(i, remainder) for those of the `count` spans from `index` that have one.
  template <class Body>
  void for_each_remainder(int64_t index, int64_t count, const Body& body) const {
    const std::string_view flags(has_remainder_ + index, count);
    for (size_t i = flags.find(1); i != std::string_view::npos; i = flags.find(1, i + 1)) {
      body(static_cast<int64_t>(i), remainders_ + index + i);
    }
  }

 private:
  ActivationSpan* spans_;
  ActivationSpan* remainders_;
  char* has_remainder_;
};

}  // namespace tileq::cpu
