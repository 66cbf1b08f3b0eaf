// The gated delta net: see op::Convolution and op::DeltaRule.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// It follows Convolve, with a row for each part of the batch.
struct KeepHistory {
  using Arguments = ConvolutionArguments;
  static constexpr const char* kName = "keep_history";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t index, int channel) {
    const auto part = load<PartView>(a.batch.parts + index);
    float* history = a.state + int64_t{part.sequence} * a.history * a.width + channel;
    for (int k = 0; k < a.history; ++k) {
      const int t = part.count - a.history + k;
      float value = 0;
      if (t >= 0) {
        const int64_t token = load<int32_t>(a.batch.order + part.first + t);
        value = load<float>(a.x.at(token, channel));
      } else if (part.position > 0) {
        value = load<float>(history + (k + part.count) * a.width);
      }
      store(history + k * a.width, value);
    }
  }
};

// Its rows follow BatchView::order, in which a token's predecessors lie just before it.
struct Convolve {
  using Arguments = ConvolutionArguments;
  static constexpr const char* kName = "convolve";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t index, int channel) {
    const int64_t token = load<int32_t>(a.batch.order + index);
    const int64_t sequence = load<int32_t>(a.batch.sequences + token);
    const int position = load<int32_t>(a.batch.positions + token);
    int64_t remembered = (sequence + 1) * a.history;
    float sum = 0;
    for (int back = 0; back <= a.history && back <= position; ++back) {
      const int64_t other = back <= index ? load<int32_t>(a.batch.order + index - back) : -1;
      const bool is_in_batch = other >= 0 && load<int32_t>(a.batch.sequences + other) == sequence;
      const float* from =
          is_in_batch ? a.x.at(other, channel) : a.state + --remembered * a.width + channel;
      sum = fmaf(load<float>(from), load<float>(a.weights + (a.history - back) * a.width + channel),
                 sum);
    }
    store(a.out + token * a.width + channel, sum / (1 + expf(-sum)));
    if (a.keeps) KeepHistory::at(a, index, channel);
  }
};

struct DeltaGates {
  float decay;
  float strength;
};

TILEQ_DEVICE DeltaGates delta_gates(const DeltaRuleArguments& a, int64_t token, int head) {
  const float x = load<float>(a.forgetting.at(token, head)) + load<float>(a.bias + head);
  return {expf(load<float>(a.rates + head) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))))),
          1 / (1 + expf(-load<float>(a.writing.at(token, head))))};
}

// The first row of a column of a head's stored matrix.
TILEQ_DEVICE float* delta_column(const DeltaRuleArguments& a, int64_t sequence, int head,
                                 int column) {
  constexpr int kBand = DeltaHeads::kBandColumns;
  return a.state + (sequence * a.heads.value_heads + head) * a.heads.matrix_floats() +
         column / kBand * a.heads.band_floats() + column % kBand;
}

// Block (x, y, z) takes part x's tokens in order, for value head y and the z-th set of its columns.
// The matrix stays in registers throughout: lane 4g + t has rows t, t + 4 and so on of column g.
template <int kMostKeySize>
struct DeltaRule {
  using Arguments = DeltaRuleArguments;
  static constexpr const char* kName = "delta_rule";
  static constexpr int kThreads = kDeltaBlockColumns * kDeltaColumnLanes;
  static constexpr int kBlocks = 1;
  static constexpr int kRows = kMostKeySize / kDeltaColumnLanes;
  static constexpr int kBand = DeltaHeads::kBandColumns;

  static TILEQ_DEVICE int row_of(int r) { return r * kDeltaColumnLanes + lane_column(); }
  static TILEQ_DEVICE float total(float own) { return sum_of_lanes(own, kDeltaColumnLanes); }

  static TILEQ_DEVICE void step(const Arguments& a, int64_t token, int column,
                                float (&matrix)[kRows]) {
    const DeltaHeads& heads = a.heads;
    const int head = block_y();
    const float* row = a.x + token * heads.width();
    const float* queries = row + heads.key_head(head) * heads.key_size;
    float keys[kRows] = {};
    float key_square = 0;
    float query_square = 0;
    float overlap = 0;
    float by_key = 0;
    float by_query = 0;
    TILEQ_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      if (row_of(r) >= heads.key_size) continue;
      const auto query = load<float>(queries + row_of(r));
      keys[r] = load<float>(queries + heads.key_width() + row_of(r));
      key_square = fmaf(keys[r], keys[r], key_square);
      query_square = fmaf(query, query, query_square);
      overlap = fmaf(query, keys[r], overlap);
      by_key = fmaf(keys[r], matrix[r], by_key);
      by_query = fmaf(query, matrix[r], by_query);
    }
    const auto [decay, strength] = delta_gates(a, token, head);
    const bool exists = column < heads.value_size;
    const int own = head * heads.value_size + column;
    const float value = exists ? load<float>(row + 2 * heads.key_width() + own) : 0;

    // The keys and queries stay as they are, and their lengths go into the sums.
    const float key_scale = 1 / sqrtf(total(key_square) + kDeltaEpsilon);
    const float correction = (value - decay * key_scale * total(by_key)) * strength * key_scale;
    const float out =
        total(fmaf(overlap, correction, decay * by_query)) /
        sqrtf((total(query_square) + kDeltaEpsilon) * static_cast<float>(heads.key_size));
    if (exists && lane_column() == 0) store(a.out + token * heads.value_width() + own, out);
    TILEQ_UNROLLED
    for (int r = 0; r < kRows; ++r) matrix[r] = fmaf(keys[r], correction, decay * matrix[r]);
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    const DeltaHeads& heads = a.heads;
    const int column = block_z() * kDeltaBlockColumns + thread_index() / kDeltaColumnLanes;
    if (column - lane_row() >= heads.value_size) return;
    const auto part = load<PartView>(a.batch.parts + block_x());
    if (part.count >= a.least_chunked) return;
    float* stored = delta_column(a, part.sequence, block_y(), column);
    float matrix[kRows] = {};
    TILEQ_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      if (part.position > 0 && row_of(r) < heads.key_size)
        matrix[r] = load<float>(stored + row_of(r) * kBand);
    }
    TILEQ_ROLLED
    for (int t = 0; t < part.count; ++t)
      step(a, load<int32_t>(a.batch.order + part.first + t), column, matrix);
    TILEQ_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      if (row_of(r) < heads.key_size) store(stored + row_of(r) * kBand, matrix[r]);
    }
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
