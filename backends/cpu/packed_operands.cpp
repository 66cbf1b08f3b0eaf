#include "backends/cpu/packed_operands.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace tileq::cpu {

float pack_vector(const PackedKernels& kernels, const float* x, int64_t size, float* words) {
  const float scale = kernels.scale_of(x, size);
  kernels.pack(x, scale, x + size / 2, scale, size / 2, words, size / 2);
  return scale;
}

PackedLanes::PackedLanes(int64_t length, Room& room)
    : kernels(&room.kernels),
      size(length),
      steps(padded(length) / kernels->word_values),
      words(room.take(steps * kBlockLanes)),
      scales(room.take(kBlockLanes)),
      spare(room.take(padded(length) + steps)) {}

void PackedLanes::put(int64_t lane, const float* x, int64_t stride, float factor) const {
  if (stride != 1 || size != padded(size)) {
    for (int64_t i = 0; i < size; ++i) spare[i] = x[i * stride];
    std::fill(spare + size, spare + padded(size), 0.0F);
    x = spare;
  }
  float* packed = spare + padded(size);
  scales[lane] = factor * pack_vector(*kernels, x, padded(size), packed);
  for (int64_t step = 0; step < steps; ++step) words[step * kBlockLanes + lane] = packed[step];
}

void PackedLanes::clear(int64_t first_lane, int64_t end_lane) const {
  if (first_lane == end_lane) return;
  std::fill(scales + first_lane, scales + end_lane, 0.0F);
  for (float* row = words; row < words + steps * kBlockLanes; row += kBlockLanes)
    std::fill(row + first_lane, row + end_lane, 0.0F);
}

void RunningSums::start() const {
  std::fill_n(memory, floats(value_size), 0.0F);
  std::fill_n(reference(), kBlockLanes, std::numeric_limits<float>::lowest());
}

void RunningSums::merge(const RunningSums& other, int64_t lanes) const {
  std::array<float, kBlockLanes> own_fades;
  std::array<float, kBlockLanes> other_fades;
  for (int64_t i = 0; i < lanes; ++i) {
    const float top = std::max(reference()[i], other.reference()[i]);
    own_fades[i] = std::exp(reference()[i] - top);
    other_fades[i] = std::exp(other.reference()[i] - top);
    reference()[i] = top;
  }
  // The totals are the row before the sums.
  for (int64_t row = 0; row <= value_size; ++row) {
    float* own = totals() + row * kBlockLanes;
    const float* theirs = other.totals() + row * kBlockLanes;
#pragma omp simd
    for (int64_t i = 0; i < lanes; ++i) own[i] = own[i] * own_fades[i] + theirs[i] * other_fades[i];
  }
}

void RunningSums::write(int64_t lane, float* out) const {
  const float inverse = 1 / totals()[lane];
  const float* own = sums() + lane;
  for (int64_t i = 0; i < value_size; ++i) out[i] = own[i * kBlockLanes] * inverse;
}

}  // namespace tileq::cpu
