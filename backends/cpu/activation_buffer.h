#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/activations.h"
#include "backends/cpu/kernels/kernels.h"

namespace tileq::cpu {

// The input of a matmul, as its kernel reads it. Span s of token t is at index s * tokens + t, so
// that a tile meets its tokens one after another.
//
// Real models have a few activations hundreds of times the size of their neighbours, which a shared
// scale would round to zero. Such outliers are taken out of their span and kept as floats, as in
// LLM.int8() (Dettmers et al., 2022).
class ActivationBuffer {
 public:
  static int64_t bytes(int64_t spans);
  // It borrows that much memory, aligned to 64 bytes.
  ActivationBuffer(uint8_t* memory, int64_t spans)
      : spans_(reinterpret_cast<ActivationSpan*>(memory)),
        outliers_(reinterpret_cast<OutlierList*>(spans_ + spans)),
        has_outliers_(reinterpret_cast<uint8_t*>(outliers_ + spans)) {}

  // `energies` are those of the columns of x, if it is rounded to int8. Different threads may fill
  // different indices.
  void fill(const Kernels& kernels, const ActivationSpec& spec, const float* x,
            const float* energies, int count, int64_t index) const;

  const ActivationSpan* spans(int64_t index) const { return spans_ + index; }
  const FloatSpan* floats(int64_t index) const { return float_spans() + index; }
  const OutlierList* outliers(int64_t index) const { return outliers_ + index; }

  // Which of the spans from `index` have outliers, counted from there. `room` has a place for each
  // span to look at. Only those spans' lists are valid.
  std::span<const uint16_t> find_outliers(int64_t index, std::span<uint16_t> room) const {
    if (room.size() == 1 && has_outliers_[index] == 0) return {};
    return list_outliers(index, room);
  }

 private:
  std::span<const uint16_t> list_outliers(int64_t index, std::span<uint16_t> room) const;
  FloatSpan* float_spans() const { return reinterpret_cast<FloatSpan*>(spans_); }
  void round_to_bytes(const Kernels& kernels, const ActivationSpec& spec, const float* x,
                      const float* energies, int count, int64_t index) const;

  ActivationSpan* spans_;
  OutlierList* outliers_;
  uint8_t* has_outliers_;
};

}  // namespace tileq::cpu
