// Norms and RoPE, for the kernels that apply them alone and for those that do so as they read.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// Four floats, of which only the first `count` exist. The others are zero.
TILEQ_DEVICE void load_quad(const float* from, int count, float (&x)[4]) {
  if (count >= 4 && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
    const auto words = load<Words<4>>(from);
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) x[i] = as_float(words.at[i]);
  } else {
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) x[i] = i < count ? load<float>(from + i) : 0;
  }
}

TILEQ_DEVICE float with_addends(const Addends& addends, int64_t index, float value) {
  if (addends.first != nullptr) value += load<float>(addends.first + index);
  if (addends.second != nullptr) value += load<float>(addends.second + index);
  return value;
}

// What a norm has found out about one vector.
struct Normalizer {
  float mean = 0;
  float scale = 1;

  // `total(term, part)` is the sum of term(x) over the vector. It is called once for each part.
  template <class Total>
  static TILEQ_DEVICE Normalizer of(const NormView& norm, int length, const Total& total) {
    const auto count = static_cast<float>(length);
    const float centre = norm.centered ? total([](float x) { return x; }, 0) / count : 0;
    const float squares = total([&](float x) { return (x - centre) * (x - centre); }, 1);
    return {centre, 1 / sqrtf(squares / count + norm.epsilon)};
  }

  // For a whole block, through kNormBytes of shared memory.
  static TILEQ_DEVICE Normalizer of_block(const NormView& norm, const float* from, int length,
                                          uint8_t* sums) {
    return of(norm, length, [&](const auto& term, int part) {
      float sum = 0;
      for (int j = 4 * thread_index(); j < length; j += 4 * block_threads()) {
        float x[4];
        load_quad(from + j, length - j, x);
        TILEQ_UNROLLED
        for (int i = 0; i < 4; ++i) sum += j + i < length ? term(x[i]) : 0;
      }
      return sum_of_block(sum, sums + part * kNormBytes / 2);
    });
  }

  TILEQ_DEVICE float apply(float x, float gain, float bias) const {
    return fmaf((x - mean) * scale, gain, bias);
  }
  TILEQ_DEVICE float apply(const NormView& norm, float x, int j) const {
    return apply(x, load<float>(norm.gain + j),
                 norm.bias == nullptr ? 0 : load<float>(norm.bias + j));
  }
};

// Value j of a head after RoPE, where value(i) is value i before it.
template <class Value>
TILEQ_DEVICE float turned(const RopeView& rope, int64_t row, int j, float own, const Value& value) {
  if (j >= 2 * rope.pairs) return own;
  const bool is_second = rope.adjacent_pairs ? j % 2 != 0 : j >= rope.pairs;
  const int distance = rope.adjacent_pairs ? 1 : rope.pairs;
  const int pair = rope.adjacent_pairs ? j / 2 : is_second ? j - rope.pairs : j;
  const auto cosine = load<float>(rope.angles + 2 * row * rope.pairs + pair);
  const auto sine = load<float>(rope.angles + (2 * row + 1) * rope.pairs + pair);
  const float other = value(is_second ? j - distance : j + distance);
  return is_second ? fmaf(other, sine, own * cosine) : fmaf(own, cosine, -other * sine);
}

// For a warp: vector `index` of a row. A lane gets every 32nd value, and zeros past the end.
template <int kEach>
TILEQ_DEVICE void read_vector(const Vectors& source, int64_t row, int index, int size,
                              float (&x)[kEach]) {
  const float* from = source.rows.at(row, index * size);
  const auto for_each = [&](const auto& change) {
    TILEQ_UNROLLED
    for (int i = 0; i < kEach; ++i) {
      const int j = i * kWarpLanes + lane_index();
      if (j < size) change(x[i], j);
    }
  };
  TILEQ_UNROLLED
  for (float& value : x) value = 0;
  for_each([&](float& value, int j) { value = load<float>(from + j); });

  Normalizer normalizer;
  const bool norms = source.norm.gain != nullptr;
  const auto normalize = [&] {
    normalizer = Normalizer::of(source.norm, size, [&](const auto& term, int /*part*/) {
      float sum = 0;
      for_each([&](float value, int /*j*/) { sum += term(value); });
      return sum_of_lanes(sum, kWarpLanes);
    });
    for_each([&](float& value, int j) { value = normalizer.apply(source.norm, value, j); });
  };
  const bool norms_first = norms && !source.turns_first;
  if (norms_first) normalize();
  if (source.rope.angles != nullptr) {
    // Another lane has the other of a pair. Making it again is simpler than finding it.
    const auto other = [&](int j) {
      const auto value = load<float>(from + j);
      return norms_first ? normalizer.apply(source.norm, value, j) : value;
    };
    for_each([&](float& value, int j) { value = turned(source.rope, row, j, value, other); });
  }
  if (norms && !norms_first) normalize();
}

}  // namespace tileq::cuda::TILEQ_TARGET
