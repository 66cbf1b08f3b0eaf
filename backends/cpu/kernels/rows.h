// Norms, activation functions, RoPE, softmax and the KV cache. Tails go through the same vector
// code, padded, so a result does not depend on where its piece of work began.
#pragma once

#include "backends/cpu/kernels/delta.h"
#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/outliers.h"
#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
struct Rows {
  using Floats = typename S::Floats;
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  // The vector at `i` of an array of `count`.
  TILEQ_INLINE static Floats get(const float* from, int64_t i, int64_t count, float padding = 0) {
    if (i + S::kLanes <= count) return S::load(from + i);
    float lanes[S::kLanes];
    for (int lane = 0; lane < S::kLanes; ++lane) {
      lanes[lane] = i + lane < count ? from[i + lane] : padding;
    }
    return S::load(lanes);
  }

  template <class Element>
  TILEQ_INLINE static void put(Element* to, int64_t i, int64_t count, Floats value) {
    if (i + S::kLanes <= count) return S::store(to + i, value);
    Element lanes[S::kLanes];
    S::store(lanes, value);
    for (int lane = 0; i + lane < count; ++lane) to[i + lane] = lanes[lane];
  }

  // A NaN passes through.
  TILEQ_INLINE static Floats clamp(Floats x, float size) {
    return S::max(S::splat(-size), S::min(S::splat(size), x));
  }

  // 2^n times a Taylor series in the remainder, within 2e-7. The clamp keeps results, and products
  // of them, out of the slow subnormal range.
  TILEQ_INLINE static Floats exp(Floats x) {
    x = clamp(x, 70);
    const auto n = S::round(x * 1.44269504F);
    const Floats whole = S::to_floats(n);
    const Floats r =
        S::fma(whole, S::splat(2.12194440e-4F), S::fma(whole, S::splat(-0.693359375F), x));
    constexpr float kSeries[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    Floats sum = S::splat(1.0F / 720);
    TILEQ_UNROLL
    for (const float term : kSeries) sum = S::fma(sum, r, S::splat(term));
    return sum * S::from_bits((n + 127) << 23);
  }

  // Four running sums wait less for each other than one, and round less.
  template <int kPower>
  static float moment(const float* x, int64_t count, float center) {
    Floats sums[4] = {};
    for (int64_t first = 0; first < count; first += 4 * S::kLanes) {
      TILEQ_UNROLL
      for (int part = 0; part < 4; ++part) {
        const Floats term = get(x, first + part * S::kLanes, count, center) - center;
        sums[part] = kPower == 1 ? sums[part] + term : S::fma(term, term, sums[part]);
      }
    }
    return S::sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(count);
  }

  static void normalize(const float* x, const float* gain, const float* bias, int64_t count,
                        float epsilon, bool centered, float* out) {
    const float mean = centered ? moment<1>(x, count, 0) : 0;
    const float factor = 1 / std::sqrt(moment<2>(x, count, mean) + epsilon);
    for (int64_t i = 0; i < count; i += S::kLanes) {
      const Floats scaled = (get(x, i, count) - mean) * factor * get(gain, i, count);
      put(out, i, count, bias == nullptr ? scaled : scaled + get(bias, i, count));
    }
  }

  static void add(const float* a, const float* b, int64_t count, float* out) {
    for (int64_t i = 0; i < count; i += S::kLanes) {
      put(out, i, count, get(a, i, count) + get(b, i, count));
    }
  }

  static float dot(const float* a, const float* b, int64_t count) {
    Floats sum{};
    for (int64_t i = 0; i < count; i += S::kLanes)
      sum = S::fma(get(a, i, count), get(b, i, count), sum);
    return S::sum_lanes(sum);
  }

  // (1 + tanh u) / 2 is the sigmoid of 2u.
  TILEQ_INLINE static Floats gelu(Floats x) {
    const Floats u = x * S::fma(x * x, S::splat(kGeluCubic), S::splat(1.0F)) * (kGeluSlope / 2);
    return x / (1.0F + exp(u * -2.0F));
  }

  // Near zero, where the exponential would cancel, tanh(u) / u is a series.
  TILEQ_INLINE static Floats soft_cap(Floats x, float cap) {
    const Floats u = x / cap;
    constexpr float kSeries[] = {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
    Floats sum = S::splat(62.0F / 2835);
    TILEQ_UNROLL
    for (const float term : kSeries) sum = S::fma(sum, u * u, S::splat(term));
    return S::abs(u) < 0.25F ? x * sum : (1.0F - 2.0F / (1.0F + exp(u * 2.0F))) * cap;
  }

  TILEQ_INLINE static Floats apply(Function function, float parameter, Floats a, Floats b) {
    switch (function) {
      case Function::kScale:
        return a * parameter;
      case Function::kSoftCap:
        return soft_cap(a, parameter);
      case Function::kGelu:
        return gelu(a);
      case Function::kAdd:
        return a + b;
      case Function::kMultiply:
        return a * b;
      case Function::kSwiglu:
        return a / (1.0F + exp(-a)) * b;
      case Function::kGeglu:
        return gelu(a) * b;
      case Function::kSigmoidGate:
        return b / (1.0F + exp(-a));
      case Function::kClampedSwiglu:
        a = S::min(S::splat(parameter), a);
        return a / (1.0F + exp(a * -kClampedSwigluSlope)) * (clamp(b, parameter) + 1.0F);
    }
    return a;
  }

  // The branch is the same for every vector, so it costs next to nothing.
  static void map(Function function, float parameter, const float* a, const float* b, int64_t count,
                  float* out) {
    if (function == Function::kAdd) return add(a, b, count, out);
    for (int64_t i = 0; i < count; i += S::kLanes) {
      put(out, i, count, apply(function, parameter, get(a, i, count), get(b, i, count)));
    }
  }

  static void rotate(const float* x, const float* angles, int64_t pairs, bool adjacent,
                     float* out) {
    if (adjacent) {
      // The compiler knows each instruction set's best way to part and rejoin pairs.
#pragma omp simd
      for (int64_t i = 0; i < pairs; ++i) {
        const float a = x[2 * i];
        const float b = x[2 * i + 1];
        out[2 * i] = a * angles[i] - b * angles[pairs + i];
        out[2 * i + 1] = a * angles[pairs + i] + b * angles[i];
      }
      return;
    }
    for (int64_t i = 0; i < pairs; i += S::kLanes) {
      const Floats a = get(x, i, pairs);
      const Floats b = get(x + pairs, i, pairs);
      const Floats cosine = get(angles, i, pairs);
      const Floats sine = get(angles + pairs, i, pairs);
      put(out, i, pairs, a * cosine - b * sine);
      put(out + pairs, i, pairs, a * sine + b * cosine);
    }
  }

  // Infinite if there is a NaN.
  TILEQ_INLINE static float largest_size(const float* x, int64_t count) {
    Floats sizes{};
    for (int64_t i = 0; i < count; i += S::kLanes)
      sizes = S::max(sizes, S::min(S::abs(get(x, i, count)), S::splat(kInfinity)));
    return S::max_lane(sizes);
  }

  static int to_halves(const float* x, int64_t count, Half* out) {
    const float largest = largest_size(x, count);
    if (largest == kInfinity) {
      std::fill_n(out, count, Half{});
      return CacheExponents::kNotFinite;
    }
    const int exponent = half_range_exponent(std::bit_cast<uint32_t>(largest));
    const auto inverse = std::bit_cast<float>(power_of_two_bits(-exponent));
    for (int64_t i = 0; i < count; i += S::kLanes) put(out, i, count, get(x, i, count) * inverse);
    return exponent;
  }

  static int to_codes(const float* x, int64_t count, int8_t* codes, Half* scales) {
    const float largest = largest_size(x, count);
    const bool is_finite = largest != kInfinity;
    const int exponent = is_finite ? half_range_exponent(std::bit_cast<uint32_t>(largest)) : 0;
    const auto inverse = std::bit_cast<float>(power_of_two_bits(-exponent));
    for (int64_t first = 0; first < count; first += kCacheGroup, scales += kScoreTile) {
      const int64_t size = std::min<int64_t>(kCacheGroup, count - first);
      const float own = is_finite ? largest_size(x + first, size) * inverse : 0;
      *scales = to_half(own / 127);
      if (to_float(*scales) * 127 < own) ++scales->bits;
      const float scale = to_float(*scales);
      int32_t rounded[kCacheGroup] = {};
      for (int64_t i = 0; scale != 0 && i < size; i += S::kLanes)
        S::store_ints(rounded + i, S::round(get(x + first, i, size) * inverse / scale));
      for (int64_t i = 0; i < size; ++i) codes[first + i] = static_cast<int8_t>(rounded[i]);
    }
    return is_finite ? exponent : CacheExponents::kNotFinite;
  }

  static void unpack_keys(const int8_t* codes, const Half* scales, int64_t depth, float* out) {
    float factors[kScoreTile];
    for (int i = 0; i < kScoreTile; i += S::kLanes) S::store(factors + i, S::load(scales + i));
    for (int64_t row = 0; row < depth; ++row, codes += kScoreTile, out += kScoreTile) {
      for (int i = 0; i < kScoreTile; i += S::kLanes)
        S::store(out + i, load_floats<S>(codes + i) * S::load(factors + i));
    }
  }

  static void softmax_step(float* scores, int valid, Softmax& state, float* out, int64_t width) {
    for (int i = valid; i < kScoreTile; ++i) scores[i] = -kInfinity;
    Floats top = S::splat(state.largest);
    for (int i = 0; i < kScoreTile; i += S::kLanes) top = S::max(top, S::load(scores + i));
    const float largest = S::max_lane(top);
    if (largest != state.largest) {
      const float fade = std::exp(state.largest - largest);
      for (int64_t i = 0; i < width; i += S::kLanes) S::store(out + i, S::load(out + i) * fade);
      state = {largest, state.sum * fade};
    }
    Floats sum{};
    for (int i = 0; i < kScoreTile; i += S::kLanes) {
      const Floats score = S::load(scores + i);
      const Floats weight = score == -kInfinity ? Floats{} : exp(score - largest);
      S::store(scores + i, weight);
      sum += weight;
    }
    state.sum += S::sum_lanes(sum);
  }

  static constexpr FloatKernels kKernels = {multiply_floats<S, float>,
                                            multiply_floats<S, Half>,
                                            multiply_floats<S, Bfloat>,
                                            multiply_floats<S, E4m3>,
                                            multiply_floats<S, int8_t>,
                                            widen_floats<S, float>,
                                            widen_floats<S, Half>,
                                            widen_floats<S, Bfloat>,
                                            widen_floats<S, E4m3>,
                                            normalize,
                                            add,
                                            dot,
                                            Delta<S>::kKernels,
                                            map,
                                            rotate,
                                            to_halves,
                                            to_codes,
                                            unpack_keys,
                                            Outliers<S>::measure_span,
                                            Outliers<S>::take,
                                            Outliers<S>::take_peaks,
                                            Outliers<S>::add,
                                            softmax_step};
};

}  // namespace tileq::cpu
