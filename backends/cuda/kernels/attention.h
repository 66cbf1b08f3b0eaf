// Attention on tensor cores, 32 positions at a time, with a running softmax.
//
// The queries that share a key head are numbered by token and then by head, and a warp takes 16 of
// them, so even one token reads each key once. When that makes too few blocks, they split the
// positions, and a second kernel merges their results.
#pragma once

#include "backends/cuda/kernels/simt.h"
#include "backends/half_range.h"

namespace tileq::cuda::TILEQ_TARGET {

TILEQ_DEVICE float two_to(int exponent) { return as_float(power_of_two_bits(exponent)); }

// For a warp: the exponent of a vector of which each lane holds some values.
template <int kCount>
TILEQ_DEVICE int exponent_of(const float (&x)[kCount]) {
  float largest = 0;
  TILEQ_UNROLLED
  for (const float value : x) largest = fmaxf(largest, fminf(fabsf(value), INFINITY));
  largest = max_of_lanes(largest, kWarpLanes);
  return largest < INFINITY ? half_range_exponent(as_bits(largest)) : CacheExponents::kNotFinite;
}

// What the halves of a vector with that exponent are to be multiplied by.
TILEQ_DEVICE float scale_of(int exponent) {
  return exponent == CacheExponents::kNotFinite ? NAN : two_to(exponent);
}

// A value of that vector, in the range of fp16.
TILEQ_DEVICE float within_half(float value, int exponent) {
  return exponent == CacheExponents::kNotFinite ? 0 : value * two_to(-exponent);
}

// Block (x, y) takes token x, and each warp one of its key heads.
struct StoreInCache {
  using Arguments = AttentionArguments;
  static constexpr const char* kName = "store in cache";
  static constexpr int kThreads = kStoreWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    constexpr int kEach = kMaxHeadSize / kWarpLanes;
    const int head = block_y() * kStoreWarps + warp_index();
    if (head >= a.key_heads) return;
    const int64_t from = (int64_t{block_x()} * a.key_heads + head) * a.head_size;
    const int64_t row = int64_t{head} * a.positions + load<int32_t>(a.state) + block_x();
    float key[kEach];
    float value[kEach];
    TILEQ_UNROLLED
    for (int i = 0; i < kEach; ++i) {
      const int j = i * kWarpLanes + lane_index();
      key[i] = j < a.head_size ? load<float>(a.keys + from + j) : 0;
      value[i] = j < a.head_size ? load<float>(a.values + from + j) : 0;
    }
    const int of_key = exponent_of(key);
    const int of_value = exponent_of(value);
    TILEQ_UNROLLED
    for (int i = 0; i < kEach; ++i) {
      const int j = i * kWarpLanes + lane_index();
      if (j >= a.head_size) break;
      const uint32_t both =
          pack_halves(within_half(key[i], of_key), within_half(value[i], of_value));
      store(a.key_cache + row * a.padded_size + j, static_cast<uint16_t>(both));
      store(a.value_cache + row * a.padded_size + j, static_cast<uint16_t>(both >> 16));
    }
    if (lane_index() != 0) return;
    const bool finite = of_value != CacheExponents::kNotFinite;
    store(a.exponents + row, CacheExponents{static_cast<int16_t>(finite ? of_key : of_value),
                                            static_cast<int16_t>(finite ? of_value : 0)});
  }
};

// Scores are base-2 logarithms, and above this. It is finite so that differences are never NaN.
inline constexpr float kLeastScore = -1e30F;

template <int kSize>
class QueryBlock {
  static constexpr int kPitch = attention_pitch(kSize);
  static constexpr int kPositions = kAttentionPositions;

 public:
  TILEQ_DEVICE explicit QueryBlock(const AttentionArguments& a)
      : a_(a),
        sharing_(a.heads / a.key_heads),
        first_query_(block_x() * 16 * a.query_warps),
        queries_(std::min(16 * a.query_warps, a.tokens * sharing_ - first_query_)),
        position_(load<int32_t>(a.state)) {}

  TILEQ_DEVICE void run() {
    const int steps = position_of(queries_ - 1) / kPositions + 1;
    const int skipped = std::max(0, position_of(0) + 1 - a_.window) / kPositions;
    const int split_steps = (steps - skipped + a_.splits - 1) / a_.splits;
    const int first = skipped + block_z() * split_steps;
    const int end = std::min(steps, first + split_steps);
    if (first < end) {
      fetch(first);
      stage_queries();
    }
    TILEQ_ROLLED
    for (int step = first; step < end; ++step) {
      wait_copies<0>();
      sync_block();
      if (step + 1 < end) fetch(step + 1);
      if (16 * warp_index() < queries_) attend(step);
    }
    if (16 * warp_index() < queries_) write();
  }

 private:
  TILEQ_DEVICE int position_of(int query) const {
    return position_ + (first_query_ + query) / sharing_;
  }
  // Among all tokens' heads.
  TILEQ_DEVICE int64_t head_of(int query) const {
    const int index = first_query_ + query;
    return int64_t{index / sharing_} * a_.heads + block_y() * sharing_ + index % sharing_;
  }
  // Shared memory has two stages of keys and values, and then each warp's queries.
  static TILEQ_DEVICE uint8_t* keys(int step) {
    return shared_memory() + step % 2 * 2 * kPositions * kPitch;
  }
  static TILEQ_DEVICE uint8_t* values(int step) { return keys(step) + kPositions * kPitch; }
  static TILEQ_DEVICE uint8_t* query_row(int query) {
    return shared_memory() + (4 * kPositions + query / 16 * 32 + query % 16) * kPitch;
  }
  // In the padding of its row.
  static TILEQ_DEVICE uint8_t* query_scale(int query) { return query_row(query) + 2 * kSize; }

  TILEQ_DEVICE void fetch(int step) const {
    const int64_t first = (int64_t{block_y()} * a_.positions + step * kPositions) * kSize;
    TILEQ_UNROLLED
    for (int i = 0; i < kPositions * kSize; i += 8 * kAttentionWarps * kWarpLanes) {
      const int element = i + 8 * thread_index();
      const int at = element / kSize * kPitch + element % kSize * 2;
      copy_async(keys(step) + at, a_.key_cache + first + element);
      copy_async(values(step) + at, a_.value_cache + first + element);
    }
    commit_copies();
  }

  // Scores can be in the hundreds, where one fp16 would shift the softmax. So a query is the sum of
  // two, the second 16 rows further on.
  TILEQ_DEVICE void stage_queries() const {
    TILEQ_ROLLED
    for (int query = warp_index(); query < (queries_ + 15) / 16 * 16; query += kAttentionWarps) {
      const int64_t first = head_of(query) * a_.head_size;
      float own[kSize / kWarpLanes];
      TILEQ_UNROLLED
      for (int i = 0; i < kSize / kWarpLanes; ++i) {
        const int j = i * kWarpLanes + lane_index();
        own[i] = query < queries_ && j < a_.head_size
                     ? load<float>(a_.queries + first + j) * a_.score_scale
                     : 0;
      }
      const int exponent = exponent_of(own);
      if (lane_index() == 0) store(query_scale(query), scale_of(exponent));
      TILEQ_UNROLLED
      for (int i = 0; i < kSize / kWarpLanes; ++i) {
        const int j = i * kWarpLanes + lane_index();
        const float value = within_half(own[i], exponent);
        const uint32_t both = pack_halves(value, value - half_to_float(pack_halves(value, 0)));
        store(query_row(query) + 2 * j, static_cast<uint16_t>(both));
        store(query_row(query) + 16 * kPitch + 2 * j, static_cast<uint16_t>(both >> 16));
      }
    }
  }

  TILEQ_DEVICE void score(int step, float (&scores)[kPositions / 8][4]) const {
    const int lane = lane_index();
    const uint8_t* query = query_row(16 * warp_index() + lane % 16) + lane / 16 * 16;
    const uint8_t* key = keys(step) + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
    TILEQ_UNROLLED
    for (int at = 0; at < 2 * kSize; at += 32) {
      const Words<4> parts[2] = {load_matrices(query + at),
                                 load_matrices(query + 16 * kPitch + at)};
      TILEQ_UNROLLED
      for (int n = 0; n < kPositions / 8; n += 2) {
        const Words<4> k = load_matrices(key + 8 * n * kPitch + at);
        TILEQ_UNROLLED
        for (const Words<4>& part : parts) {
          mma_halves(part, {{k.at[0], k.at[1]}}, scores[n]);
          mma_halves(part, {{k.at[2], k.at[3]}}, scores[n + 1]);
        }
      }
    }
  }

  // Undoes the scaling of queries and keys, and applies any soft cap. A value's exponent joins its
  // score, which keeps its weight within fp16, and `corrections` then take it out of the total of
  // the weights.
  TILEQ_DEVICE void apply_exponents(const CacheExponents* exponents,
                                    float (&scores)[kPositions / 8][4],
                                    float (&corrections)[kPositions / 4]) const {
    TILEQ_UNROLLED
    for (int i = 0; i < kPositions / 4; ++i) {
      const auto own = load<CacheExponents>(exponents + i / 2 * 8 + 2 * lane_column() + i % 2);
      corrections[i] = two_to(-own.value);
      TILEQ_UNROLLED
      for (int h = 0; h < 2; ++h) {
        const auto scale = load<float>(query_scale(16 * warp_index() + lane_row() + 8 * h));
        float& value = scores[i / 2][2 * h + i % 2];
        value *= scale * scale_of(own.key);
        if (a_.soft_cap != 0) value = a_.soft_cap * tanhf(value * reciprocal(a_.soft_cap));
        value += static_cast<float>(own.value);
      }
    }
  }

  // Turns the scores of query g + 8h into weights, and rescales what came before.
  TILEQ_DEVICE void weigh(int step, int h, float (&scores)[kPositions / 8][4],
                          const float (&corrections)[kPositions / 4]) {
    const int last =
        position_of(16 * warp_index() + lane_row() + 8 * h) - step * kPositions - 2 * lane_column();
    float largest = largest_[h];
    TILEQ_UNROLLED
    for (int i = 0; i < kPositions / 4; ++i) {
      float& value = scores[i / 2][2 * h + i % 2];
      // As unsigned, a position in the future is older than any window.
      const auto age = static_cast<uint32_t>(last - (i / 2 * 8 + i % 2));
      if (age >= static_cast<uint32_t>(a_.window)) value = -INFINITY;
      largest = fmaxf(largest, value);
    }
    largest = max_of_lanes(largest, 4);
    const float fade = power_of_two(largest_[h] - largest);
    largest_[h] = largest;
    totals_[h] *= fade;
    TILEQ_UNROLLED
    for (int i = 0; i < kPositions / 4; ++i) {
      float& value = scores[i / 2][2 * h + i % 2];
      value = power_of_two(value - largest);
      totals_[h] = fmaf(value, corrections[i], totals_[h]);
    }
    TILEQ_UNROLLED
    for (int i = 0; i < kSize / 4; ++i) sums_[i / 2][2 * h + i % 2] *= fade;
  }

  TILEQ_DEVICE void attend(int step) {
    static_assert(kPositions == kWarpLanes);
    const CacheExponents* exponents =
        a_.exponents + int64_t{block_y()} * a_.positions + step * kPositions;
    const bool is_scaled = load<uint32_t>(exponents + lane_index()) != 0 ||
                           load<float>(query_scale(16 * warp_index() + lane_index() % 16)) != 1;
    float scores[kPositions / 8][4] = {};
    score(step, scores);
    float corrections[kPositions / 4] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (ballot(is_scaled) != 0 || a_.soft_cap != 0) apply_exponents(exponents, scores, corrections);
    weigh(step, 0, scores, corrections);
    weigh(step, 1, scores, corrections);
    const uint8_t* value = values(step) + lane_index() % 16 * kPitch + lane_index() / 16 * 16;
    TILEQ_UNROLLED
    for (int n = 0; n < kPositions / 8; n += 2) {
      // Two tiles of sums are laid out like one A operand.
      const Words<4> weights = {{pack_halves(scores[n][0], scores[n][1]),
                                 pack_halves(scores[n][2], scores[n][3]),
                                 pack_halves(scores[n + 1][0], scores[n + 1][1]),
                                 pack_halves(scores[n + 1][2], scores[n + 1][3])}};
      TILEQ_UNROLLED
      for (int d = 0; d < kSize / 8; d += 2) {
        const Words<4> v = load_matrices_transposed(value + 8 * n * kPitch + 16 * d);
        mma_halves(weights, {{v.at[0], v.at[1]}}, sums_[d]);
        mma_halves(weights, {{v.at[2], v.at[3]}}, sums_[d + 1]);
      }
    }
  }

  TILEQ_DEVICE void write() const {
    const float totals[2] = {sum_of_lanes(totals_[0], 4), sum_of_lanes(totals_[1], 4)};
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      const int query = 16 * warp_index() + lane_row() + 8 * h;
      if (query >= queries_) continue;
      const int64_t slot = int64_t{block_z()} * a_.tokens * a_.heads + head_of(query);
      const bool whole = a_.splits == 1;
      float* to = whole ? a_.out + slot * a_.head_size : a_.workspace + slot * (a_.head_size + 2);
      // A sink joins last, where it cannot push the other weights below the range of fp16.
      const float sink = a_.sinks == nullptr || block_z() != 0
                             ? -INFINITY
                             : load<float>(a_.sinks + head_of(query) % a_.heads);
      const float largest = fmaxf(largest_[h], sink);
      const float fade = power_of_two(largest_[h] - largest);
      const float total = fmaf(totals[h], fade, power_of_two(sink - largest));
      const float scale = whole ? fade / total : fade;
      TILEQ_UNROLLED
      for (int i = 0; i < kSize / 4; ++i) {
        const int j = i / 2 * 8 + 2 * lane_column() + i % 2;
        if (j < a_.head_size) store(to + j, sums_[i / 2][2 * h + i % 2] * scale);
      }
      if (!whole && lane_column() == 0) {
        store(to + a_.head_size, largest);
        store(to + a_.head_size + 1, total);
      }
    }
  }

  const AttentionArguments& a_;
  int sharing_;
  int first_query_;
  int queries_;
  int position_;
  float largest_[2] = {kLeastScore, kLeastScore};
  float totals_[2] = {};
  float sums_[kSize / 8][4] = {};
};

// Block (x, y, z) takes some queries of key head y, and split z of their positions.
template <int kSize>
struct Attend {
  using Arguments = AttentionArguments;
  static constexpr const char* kName = "attend";
  static constexpr int kThreads = kAttentionWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) { QueryBlock<kSize>(a).run(); }
};

// For EachValue, with a head as the row.
struct MergeAttention {
  using Arguments = AttentionArguments;
  static constexpr const char* kName = "merge attention";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.head_size; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t head, int j) {
    const int64_t stride = int64_t{a.tokens} * a.heads * (a.head_size + 2);
    const float* first = a.workspace + head * (a.head_size + 2);
    float largest = kLeastScore;
    for (int split = 0; split < a.splits; ++split) {
      largest = fmaxf(largest, load<float>(first + split * stride + a.head_size));
    }
    float sum = 0;
    float total = 0;
    for (int split = 0; split < a.splits; ++split) {
      const float* part = first + split * stride;
      const float weight = power_of_two(load<float>(part + a.head_size) - largest);
      sum = fmaf(weight, load<float>(part + j), sum);
      total = fmaf(weight, load<float>(part + a.head_size + 1), total);
    }
    store(a.out + head * a.head_size + j, sum / total);
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
