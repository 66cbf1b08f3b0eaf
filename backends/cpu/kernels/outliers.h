// Finding the spans that have outliers, and multiplying those. See ActivationBuffer.
#pragma once

#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S>
struct Outliers {
  using Floats = typename S::Floats;

  static SpanSizes measure_span(const float* x, const float* energies, int count,
                                const float* scales, int scale_weights) {
    const int scale_bits = std::countr_zero(static_cast<unsigned>(scale_weights));
    float largest_scale = 0;
    for (int piece = 0; piece <= (count - 1) >> scale_bits; ++piece)
      largest_scale = std::max(largest_scale, scales[piece]);
    // Only extreme values need scaling to keep their squares within range. The others are then
    // measured without waiting for their scales.
    float inverse = 1;
    if (!(largest_scale > 0x1p-20F && largest_scale < 0x1p20F)) [[unlikely]] {
      if (!std::isnormal(largest_scale)) return {};
      inverse = 1 / largest_scale;
    }

    Floats largest{};
    Floats total{};
    Floats signal{};
    Floats steps{};
    Floats squares{};
    for (int first = 0; first < count; first += kSliceWeights) {
      const float step = scales[first >> scale_bits] * inverse;
      Floats slice_energies{};
      TILEQ_UNROLL
      for (int i = 0; i < kSliceWeights; i += S::kLanes) {
        const Floats energy = S::load(energies + first + i);
        const Floats size = S::abs(S::load(x + first + i));
        const Floats relative = size * inverse;
        largest = S::max(largest, size);
        total += relative;
        squares = S::fma(relative, relative, squares);
        signal = S::fma(energy * relative, relative, signal);
        slice_energies = i == 0 ? energy : slice_energies + energy;
      }
      steps = S::fma(slice_energies, S::splat(step * step), steps);
    }
    const float most = S::max_lane(largest);
    return {most,
            most * inverse * static_cast<float>(count) / S::sum_lanes(total),
            {S::sum_lanes(signal), S::sum_lanes(steps), S::sum_lanes(squares)}};
  }

  // A bit for each value of a slice that is above the limit in size.
  TILEQ_INLINE static uint32_t above(const float* slice, float limit) {
    uint32_t bits = 0;
    TILEQ_UNROLL
    for (int j = 0; j < kSliceWeights; j += S::kLanes)
      bits |= S::lanes_above(S::abs(S::load(slice + j)), S::splat(limit)) << j;
    return bits;
  }

  // body(column), for each value above the limit in size.
  template <class Body>
  TILEQ_INLINE static void for_each_above(const float* x, int count, float limit,
                                          const Body& body) {
    for (int first = 0; first < count; first += 2 * kSliceWeights) {
      uint64_t large = above(x + first, limit);
      if (first + kSliceWeights < count)
        large |= uint64_t{above(x + first + kSliceWeights, limit)} << kSliceWeights;
      for (; large != 0; large &= large - 1) body(first + std::countr_zero(large));
    }
  }

  TILEQ_INLINE static void copy_below(const float* x, int count, float limit, float* rest) {
    for (int i = 0; i < count; i += S::kLanes) {
      const Floats value = S::load(x + i);
      S::store(rest + i, S::abs(value) > limit ? Floats{} : value);
    }
  }

  static void take(const float* x, int count, float limit, float* rest, OutlierList& list) {
    for_each_above(x, count, limit, [&](int column) { list.add(x[column], column); });
    copy_below(x, count, limit, rest);
  }

  static bool take_peaks(const float* x, int count, float crest, float* rest, OutlierList& list) {
    constexpr int kMostPeaks = 8;
    Floats largest{};
    Floats total{};
    for (int first = 0; first < count; first += kSliceWeights) {
      Floats own_largest = S::abs(S::load(x + first));
      Floats own_total = own_largest;
      TILEQ_UNROLL
      for (int i = S::kLanes; i < kSliceWeights; i += S::kLanes) {
        own_largest = S::max(own_largest, S::abs(S::load(x + first + i)));
        own_total += S::abs(S::load(x + first + i));
      }
      largest = S::max(largest, own_largest);
      total += own_total;
    }
    const float most = S::max_lane(largest);
    // The largest is left out of the mean, which it could dwarf.
    float limit = (S::sum_lanes(total) - most) * crest / static_cast<float>(count);
    if (!(most > limit)) return false;

    int columns[kSpanWeights];
    int found = 0;
    for_each_above(x, count, limit, [&](int column) { columns[found++] = column; });
    if (found > kMostPeaks) {
      const auto size = [x](int column) { return std::fabs(x[column]); };
      std::ranges::nth_element(columns, columns + kMostPeaks, columns + found, std::greater(),
                               size);
      limit = size(columns[kMostPeaks]);
    }
    for (const int column : std::span(columns, std::min(found, kMostPeaks))) {
      if (std::fabs(x[column]) > limit) list.add(x[column], column);
    }
    copy_below(x, count, limit, rest);
    return true;
  }

  // kVectors of a token's sums, with the same rows of the weights.
  template <int kVectors>
  TILEQ_INLINE static void add_to_rows(const float* w, const OutlierList& list, float* sums) {
    Floats own[kVectors];
    TILEQ_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) own[v] = S::load(sums + v * S::kLanes);
    for (int first = 0; first < list.count; first += OutlierList::kBatch) {
      TILEQ_UNROLL
      for (int i = 0; i < OutlierList::kBatch; ++i) {
        const Outlier outlier = list.items[first + i];
        const float* column = w + int64_t{outlier.column()} * kBlockRows;
        TILEQ_UNROLL
        for (int64_t v = 0; v < kVectors; ++v)
          own[v] = S::fma(S::load(column + v * S::kLanes), S::splat(outlier.value()), own[v]);
      }
    }
    TILEQ_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) S::store(sums + v * S::kLanes, own[v]);
  }

  static void add(const float* w, const OutlierList* lists, std::span<const uint16_t> tokens,
                  float* sums) {
    constexpr int kVectors = std::min(kBlockRows / S::kLanes, 8);
    for (const int64_t token : tokens) {
      for (int row = 0; row < kBlockRows; row += kVectors * S::kLanes)
        add_to_rows<kVectors>(w + row, lists[token], sums + token * kBlockRows + row);
    }
  }
};

}  // namespace tileq::cpu
