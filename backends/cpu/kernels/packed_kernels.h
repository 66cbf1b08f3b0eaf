// The kernels that packed.h describes, for floats and for pairs of int16.
#pragma once

#include "backends/cpu/kernels/ceilings.h"
#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/rows.h"

namespace tileq::cpu {

template <class S, bool kPairs>
class Packed {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;

  // The length of a packed vector. By Cauchy-Schwarz, a product of two is then below 2^31, and
  // rounding costs about what fp16 does.
  static constexpr float kLength = 32000;
  // What a tile's packed weights add up to, which bounds their product with any values likewise.
  static constexpr float kTotalWeight = 32000;
  // A softmax keeps its reference until a score is this far above it, so it seldom rescales.
  static constexpr float kHeadroom = 8;
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  static void widen_halves(const void* halves, int64_t count, float factor, float* out) {
    for (int64_t i = 0; i < count; i += S::kLanes)
      S::store(out + i, S::load(static_cast<const Half*>(halves) + i) * factor);
  }

  static void widen_codes(const void* codes, const void* scales, int64_t count, float factor,
                          float* out) {
    for (int64_t first = 0; first < count; first += kCacheGroup) {
      const float scale = to_float(static_cast<const Half*>(scales)[first / kCacheGroup]) * factor;
      for (int64_t i = first; i < first + kCacheGroup; i += S::kLanes)
        S::store(out + i, load_floats<S>(static_cast<const int8_t*>(codes) + i) * scale);
    }
  }

  static float scale_of(const float* x, int64_t count) {
    if constexpr (!kPairs) return 1;
    Floats sums[2] = {};
    for (int64_t i = 0; i < count; i += 2 * S::kLanes) {
      TILEQ_UNROLL
      for (int64_t part = 0; part < 2; ++part) {
        const Floats value = S::load(x + i + part * S::kLanes);
        sums[part] = S::fma(value, value, sums[part]);
      }
    }
    const float squares = S::sum_lanes(sums[0] + sums[1]);
    if (squares > 1e-30F && squares < 1e30F) return std::sqrt(squares) * (1 / kLength);
    double wide = 0;
    for (int64_t i = 0; i < count; ++i) wide += double{x[i]} * x[i];
    return std::max(static_cast<float>(std::sqrt(wide) / kLength), 1e-37F);
  }

  TILEQ_INLINE static void put(Floats a, Floats b, float* words, int64_t apart) {
    if constexpr (kPairs) {
      S::store(words, S::from_bits((S::round(a) & 0xFFFF) | (S::round(b) << 16)));
    } else {
      S::store(words, a);
      S::store(words + apart, b);
    }
  }

  static void pack(const float* a, float a_scale, const float* b, float b_scale, int64_t count,
                   float* words, int64_t apart) {
    const float a_inverse = 1 / a_scale;
    const float b_inverse = 1 / b_scale;
    for (int64_t i = 0; i < count; i += S::kLanes)
      put(S::load(a + i) * a_inverse, S::load(b + i) * b_inverse, words + i, apart);
  }

  static void pack_columns(const float* x, int64_t count, float* words, int64_t stride,
                           float* scales) {
    const int64_t half = count / 2;
    for (int64_t lane = 0; lane < kBlockLanes; lane += S::kLanes) {
      const auto at = [&](int64_t i) { return x + i * kBlockLanes + lane; };
      Floats squares[4] = {};
      for (int64_t i = 0; kPairs && i < count; i += 4) {
        TILEQ_UNROLL
        for (int part = 0; part < 4; ++part)
          squares[part] = S::fma(S::load(at(i + part)), S::load(at(i + part)), squares[part]);
      }
      S::store(scales + lane, (squares[0] + squares[1]) + (squares[2] + squares[3]));
      for (int64_t i = lane; i < lane + S::kLanes; ++i)
        scales[i] = kPairs ? std::sqrt(scales[i] + 1e-30F) * (1 / kLength) : 1;
      const Floats inverse = 1.0F / S::load(scales + lane);
      for (int64_t i = 0; i < half; ++i)
        put(S::load(at(i)) * inverse, S::load(at(half + i)) * inverse, words + i * stride + lane,
            half * stride);
    }
  }

  TILEQ_INLINE static auto no_sum() {
    if constexpr (kPairs) {
      return Ints{};
    } else {
      return Floats{};
    }
  }

  template <class Sum>
  TILEQ_INLINE static Sum add_product(Sum sum, Floats a, Floats b) {
    if constexpr (kPairs) {
      return S::dot_pairs(sum, __builtin_bit_cast(Ints, a), __builtin_bit_cast(Ints, b));
    } else {
      return S::fma(a, b, sum);
    }
  }

  template <class Sum>
  TILEQ_INLINE static Floats as_floats(Sum sum) {
    if constexpr (kPairs) {
      return S::to_floats(sum);
    } else {
      return sum;
    }
  }

  template <int kVectors, int kRows>
  __attribute__((noinline)) static void multiply_registers(const PackedProduct& p, int64_t row,
                                                           int64_t lane) {
    const float* w = p.w + lane;
    const float* x = p.x + row * p.row_stride;
    const int64_t row_stride = p.row_stride;
    const int64_t step_stride = p.step_stride;
    decltype(no_sum()) sums[kRows][kVectors] = {};
    for (const float* end = w + p.steps * kBlockLanes; w != end; w += kBlockLanes) {
      Floats lanes[kVectors];
      TILEQ_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) lanes[v] = S::load(w + v * S::kLanes);
      TILEQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats word = S::splat(x[r * row_stride]);
        TILEQ_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = add_product(sums[r][v], lanes[v], word);
      }
      x += step_stride;
    }
    Floats lane_scales[kVectors];
    TILEQ_UNROLL
    for (int64_t v = 0; v < kVectors; ++v)
      lane_scales[v] = S::load(p.lane_scales + lane + v * S::kLanes);
    const PackedProduct own = p;  // Or each store would make the compiler read it again.
    TILEQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats scale = S::splat(own.row_scales == nullptr ? 1.0F : own.row_scales[row + r]);
      TILEQ_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        float* place = own.out + (row + r) * own.out_stride + lane + v * S::kLanes;
        const Floats before = own.adds ? S::load(place) : Floats{};
        S::store(place, S::fma(as_floats(sums[r][v]) * lane_scales[v], scale, before));
      }
    }
  }

  // Rows come in even numbers.
  template <int kVectors, int kRows>
  static void multiply_rows(const PackedProduct& p, int64_t row, int64_t lane, Upcoming& upcoming) {
    constexpr int kLines = 8;
    for (; row + kRows <= p.rows; row += kRows) {
      for (int i = 0; i < kLines && upcoming.next < upcoming.end; ++i, upcoming.next += 64)
        __builtin_prefetch(upcoming.next, 0, 2);
      multiply_registers<kVectors, kRows>(p, row, lane);
    }
    if constexpr (kRows > 2) multiply_rows<kVectors, kRows - 2>(p, row, lane, upcoming);
  }

  template <int kVectors>
  static void multiply_lanes(const PackedProduct& p, int64_t lane, Upcoming& upcoming) {
    constexpr int kWidth = kVectors * S::kLanes;
    // Six rows' sums fill three quarters of the registers.
    for (; lane + kWidth <= p.lanes; lane += kWidth)
      multiply_rows<kVectors, 6>(p, 0, lane, upcoming);
    if constexpr (kWidth > 16) multiply_lanes<kVectors / 2>(p, lane, upcoming);
  }

  static void multiply(const PackedProduct& product, Upcoming& upcoming) {
    multiply_lanes<S::kRegisters / 8>(product, 0, upcoming);
  }

  // Returns the reference of the vector at `lane`.
  TILEQ_INLINE static Floats raise_reference(const SoftmaxTile& t, int64_t lane) {
    const Floats old = S::load(t.reference + lane);
    Floats tops[2] = {old, old};
    for (int64_t slot = 0; slot < t.slots; slot += 2) {
      tops[0] = S::max(S::load(t.scores + slot * kBlockLanes + lane), tops[0]);
      tops[1] = S::max(S::load(t.scores + (slot + 1) * kBlockLanes + lane), tops[1]);
    }
    const Floats top = S::max(tops[0], tops[1]);
    if (S::max_lane(top - old) <= kHeadroom) return old;
    // The other lanes fade by exactly 1, so no query depends on its neighbours.
    const Floats reference = top - old <= kHeadroom ? old : top;
    const Floats fade = Rows<S>::exp(old - reference);
    S::store(t.reference + lane, reference);
    S::store(t.totals + lane, S::load(t.totals + lane) * fade);
    for (int64_t row = 0; row < t.sum_rows; ++row) {
      float* place = t.sums + row * kBlockLanes + lane;
      S::store(place, S::load(place) * fade);
    }
    return reference;
  }

  static void weigh(const SoftmaxTile& tile) {
    const SoftmaxTile t = tile;
    for (int64_t lane = 0; lane < t.lanes; lane += S::kLanes) {
      const Floats reference = raise_reference(t, lane);
      Floats total{};
      Floats scaled_total{};
      float* scaled = (kPairs ? t.scores : t.weights) + lane;
      for (int64_t slot = 0; slot < t.slots; ++slot) {
        const Floats score = S::load(t.scores + slot * kBlockLanes + lane);
        const Floats weight = score == -kInfinity ? Floats{} : Rows<S>::exp(score - reference);
        const Floats own = weight * t.value_scales[slot];
        S::store(scaled + slot * kBlockLanes, own);
        total += weight;
        scaled_total += own;
      }
      S::store(t.totals + lane, S::load(t.totals + lane) + total);
      const Floats scale = S::max(S::splat(1e-33F), scaled_total) * (1 / kTotalWeight);
      S::store(t.lane_scales + lane, kPairs ? scale : S::splat(1.0F));
      const Floats inverse = 1.0F / scale;
      for (int64_t slot = 0; kPairs && slot < t.slots; slot += 2) {
        put(S::load(scaled + slot * kBlockLanes) * inverse,
            S::load(scaled + (slot + 1) * kBlockLanes) * inverse,
            t.weights + slot / 2 * kBlockLanes + lane, 0);
      }
    }
  }

  struct Spinner : S {
    static Ints dot_step(Ints sum, Ints a, Ints b) { return S::dot_pairs(sum, a, b); }
  };
  static int64_t spin(int64_t rounds) {
    if constexpr (kPairs && S::kLanes > 1) return spin_multipliers<Spinner>(rounds) / 2;
    return spin_floats<S>(rounds);
  }

 public:
  static constexpr PackedKernels kKernels = {kPairs ? 2 : 1, widen_halves, widen_codes,
                                             scale_of,       pack,         pack_columns,
                                             multiply,       weigh,        spin};
};

}  // namespace tileq::cpu
