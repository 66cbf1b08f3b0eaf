#include "backends/cpu/activation_buffer.h"

#include "base/arithmetic.h"

namespace tileq::cpu {
namespace {

// Beyond this a typical value is about three steps of the scale. A Gaussian span's is 4, and about
// one span in 25 of SmolLM2's is above it.
constexpr float kMaxCrest = 40;

}  // namespace

int64_t ActivationBuffer::bytes(int64_t spans) {
  return round_up(checked_product(spans, 2 * sizeof(ActivationSpan) + 1), 64);
}

void ActivationBuffer::fill(const Kernels& kernels, const ActivationSpec& spec, const float* x,
                            int count, int64_t index) const {
  ActivationSpan& span = spans_[index];
  // The hardware follows neither rows of a few pages, nor writes that leap from span to span.
  for (int j = 0; j < kSpanWeights; j += 16) __builtin_prefetch(x + 1024 + j);
  for (size_t i = 0; i < sizeof(span); i += 64)
    __builtin_prefetch(reinterpret_cast<char*>(&span + 1) + i, 0, 2);
  kernels.quantize(spec, x, count, span);
  const bool lopsided = kernels.floats.crest(x, count) > kMaxCrest;

  has_remainder_[index] = lopsided ? 1 : 0;
  if (!lopsided) return;
  std::array<float, kSpanWeights> remainder;
  for (int first = 0; first < count; first += kUnitWeights) {
    const float scale = span.scales[first / spec.scale_weights];
    for (int j = first; j < first + kUnitWeights; ++j) {
      remainder[j] = x[j] - scale * static_cast<float>(span.values[j]);
    }
  }
  kernels.quantize(spec, remainder.data(), count, remainders_[index]);
}

}  // namespace tileq::cpu
