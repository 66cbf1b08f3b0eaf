// Attention on tensor cores, 32 positions at a time, with a running softmax.
//
// A sequence's queries that share a key head are numbered by token and then by head, and a warp
// takes a tile of 16, so even one token reads each key once. When that makes too few blocks, they
// split the positions, and their results are merged. Warps that share a tile each find all its
// scores, and sum their own columns of the values.
//
// A step of generation is one launch. The block that reaches the token's position first stores its
// key and value, and the last of a split to end does the merging.
#pragma once

#include "backends/cuda/kernels/cache.h"
#include "backends/cuda/kernels/softmax.h"
#include "backends/cuda/kernels/splits.h"

namespace tileq::cuda::TILEQ_TARGET {

template <int kSize>
class QueryBlock {
  static constexpr int kPitch = attention_pitch(kSize);
  static constexpr int kPositions = kAttentionPositions;
  static constexpr int kStages = attention_stages(kSize);
  static constexpr int kTileWarps = warps_to_a_tile(kSize);
  static constexpr int kColumns = kSize / kTileWarps;  // Of the values, for each warp.

 public:
  TILEQ_DEVICE explicit QueryBlock(const AttentionArguments& a)
      : a_(a),
        sharing_(a.heads / a.key_heads),
        part_(load<PartView>(a.batch.parts + block_x() / a.part_blocks)),
        first_query_(block_x() % a.part_blocks * 16 * a.query_tiles),
        queries_(std::min(16 * a.query_tiles, part_.count * sharing_ - first_query_)) {}

  TILEQ_DEVICE void run() {
    if (queries_ <= 0) return;
    const int steps = position_of(queries_ - 1) / kPositions + 1;
    const int skipped = std::max(0, position_of(0) + 1 - reach_of(position_of(0))) / kPositions;
    const int split_steps = (steps - skipped + a_.sums.splits - 1) / a_.sums.splits;
    const int first = skipped + block_z() * split_steps;
    const int end = std::min(steps, first + split_steps);
    // A kernel that merges them would not know which splits are empty.
    const int splits =
        a_.counters == nullptr ? a_.sums.splits : (steps - skipped + split_steps - 1) / split_steps;
    if (block_z() >= splits) return;
    if (a_.stores && first < steps && end == steps) {
      // Blocks that share the key head all store the same bytes.
      if (warp_index() == 0) store_head<kSize>(a_, token_of(0), block_y());
      sync_block();
    }
    if (first < end) {
      fetch(first);
      stage_queries();
    }
    TILEQ_ROLLED
    for (int step = first; step < end; ++step) {
      wait_copies<0>();
      sync_block();
      if (kStages > 1 && step + 1 < end) fetch(step + 1);
      if (tile_start() < queries_) attend(step);
      if (kStages == 1 && step + 1 < end) {
        sync_block();
        fetch(step + 1);
      }
    }
    if (tile_start() < queries_) write(splits == 1);
    if (a_.counters != nullptr && splits > 1) merge(splits);
  }

 private:
  TILEQ_DEVICE int position_of(int query) const {
    return part_.position + (first_query_ + query) / sharing_;
  }
  // How many positions a token sees at most, its own included.
  TILEQ_DEVICE int reach_of(int position) const {
    return a_.chunked ? position % a_.cache.window + 1 : a_.cache.window;
  }
  TILEQ_DEVICE float score_scale(int query) const {
    if (a_.temperature.weight == 0) return a_.score_scale;
    const int periods = (position_of(query) + 1) / a_.temperature.period;
    return a_.score_scale * (1 + a_.temperature.weight * log1pf(static_cast<float>(periods)));
  }
  // The warp's first query, and its first column of the values.
  static TILEQ_DEVICE int tile_start() { return warp_index() / kTileWarps * 16; }
  static TILEQ_DEVICE int first_column() { return warp_index() % kTileWarps * kColumns; }
  TILEQ_DEVICE int token_of(int query) const {
    return load<int32_t>(a_.batch.order + part_.first + (first_query_ + query) / sharing_);
  }
  // Among its token's heads,
  TILEQ_DEVICE int own_head(int query) const {
    return block_y() * sharing_ + (first_query_ + query) % sharing_;
  }
  // and among all tokens'.
  TILEQ_DEVICE int64_t head_of(int query) const {
    return int64_t{token_of(query)} * a_.heads + own_head(query);
  }
  // Shared memory has the stages of keys and values, and then each tile of queries.
  static TILEQ_DEVICE uint8_t* keys(int step) {
    return shared_memory() + step % kStages * 2 * kPositions * kPitch;
  }
  static TILEQ_DEVICE uint8_t* values(int step) { return keys(step) + kPositions * kPitch; }
  static TILEQ_DEVICE uint8_t* query_row(int query) {
    return shared_memory() + (2 * kStages * kPositions + query / 16 * 32 + query % 16) * kPitch;
  }
  // In the padding of its row.
  static TILEQ_DEVICE uint8_t* query_scale(int query) { return query_row(query) + 2 * kSize; }

  TILEQ_DEVICE const uint8_t* cache() const { return a_.cache.memory_of(part_.sequence); }
  // Among the vectors of the sequence's cache.
  TILEQ_DEVICE int64_t first_vector(int step) const {
    return int64_t{block_y()} * a_.cache.slots + step * kPositions % a_.cache.slots;
  }

  // Brings a step's keys or values to shared memory as fp16, each thread eight at a time.
  TILEQ_DEVICE void fetch(CacheVectors vectors, int64_t first, uint8_t* to) const {
    constexpr int kStride = 8 * kAttentionWarps * kWarpLanes;
    const auto place = [&](int element) {
      return to + element / kSize * kPitch + element % kSize * 2;
    };
    if (!vectors.is_coded) {
      TILEQ_UNROLLED
      for (int i = 0; i < kPositions * kSize; i += kStride) {
        const int element = i + 8 * thread_index();
        copy_async(place(element), cache() + vectors.elements + 2 * (first + element));
      }
      return;
    }
    TILEQ_ROLLED
    for (int element = 8 * thread_index(); element < kPositions * kSize; element += kStride) {
      const auto codes = load<Words<2>>(cache() + vectors.elements + first + element);
      const float scale = half_to_float(
          load<uint16_t>(cache() + vectors.scales + (first + element) / kCacheGroup * 2));
      const auto value = [&](int i) {
        return scale * static_cast<float>(static_cast<int8_t>(codes.at[i / 4] >> (i % 4 * 8)));
      };
      Words<4> halves;
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) halves.at[i] = pack_halves(value(2 * i), value(2 * i + 1));
      store(place(element), halves);
    }
  }

  TILEQ_DEVICE void fetch(int step) const {
    fetch(a_.cache.keys, first_vector(step) * kSize, keys(step));
    fetch(a_.cache.values, first_vector(step) * kSize, values(step));
    commit_copies();
  }

  // Scores can be in the hundreds, where one fp16 would shift the softmax. So a query is the sum of
  // two, the second 16 rows further on.
  TILEQ_DEVICE void stage_queries() const {
    TILEQ_ROLLED
    for (int query = warp_index(); query < (queries_ + 15) / 16 * 16; query += kAttentionWarps) {
      float own[kSize / kWarpLanes] = {};
      if (query < queries_) {
        read_vector(a_.queries, token_of(query), own_head(query), a_.head_size, own);
        const float scale = score_scale(query);
        TILEQ_UNROLLED
        for (float& value : own) value *= scale;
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
    const uint8_t* query = query_row(tile_start() + lane % 16) + lane / 16 * 16;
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
      const auto own = load<CacheExponents>(exponents + RunningSoftmax::position(i));
      corrections[i] = two_to(-own.value);
      TILEQ_UNROLLED
      for (int h = 0; h < 2; ++h) {
        const auto scale = load<float>(query_scale(tile_start() + lane_row() + 8 * h));
        float& value = scores[i / 2][2 * h + i % 2];
        value *= scale * scale_of(own.key);
        if (a_.soft_cap != 0) value = a_.soft_cap * tanhf(value * reciprocal(a_.soft_cap));
        value += static_cast<float>(own.value);
      }
    }
  }

  // Hides the positions that query g + 8h does not see.
  TILEQ_DEVICE void mask(int step, int h, float (&scores)[kPositions / 8][4]) const {
    const int position = position_of(tile_start() + lane_row() + 8 * h);
    const auto reach = static_cast<uint32_t>(reach_of(position));
    TILEQ_UNROLLED
    for (int i = 0; i < kPositions / 4; ++i) {
      // As unsigned, a position in the future is older than any window.
      const auto age =
          static_cast<uint32_t>(position - step * kPositions - RunningSoftmax::position(i));
      if (age >= reach) scores[i / 2][2 * h + i % 2] = -INFINITY;
    }
  }

  TILEQ_DEVICE void attend(int step) {
    static_assert(kPositions == kWarpLanes);
    const auto* exponents =
        reinterpret_cast<const CacheExponents*>(cache() + a_.cache.exponents) + first_vector(step);
    const bool is_scaled = load<uint32_t>(exponents + lane_index()) != 0 ||
                           load<float>(query_scale(tile_start() + lane_index() % 16)) != 1;
    float scores[kPositions / 8][4] = {};
    score(step, scores);
    float corrections[kPositions / 4] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (ballot(is_scaled) != 0 || a_.soft_cap != 0) apply_exponents(exponents, scores, corrections);
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      mask(step, h, scores);
      softmax_.weigh(h, scores, corrections, sums_);
    }
    const uint8_t* value =
        values(step) + lane_index() % 16 * kPitch + lane_index() / 16 * 16 + 2 * first_column();
    TILEQ_UNROLLED
    for (int n = 0; n < kPositions / 8; n += 2) {
      const Words<4> weights = as_operand(scores[n], scores[n + 1]);
      TILEQ_UNROLLED
      for (int d = 0; d < kColumns / 8; d += 2) {
        const Words<4> v = load_matrices_transposed(value + 8 * n * kPitch + 16 * d);
        mma_halves(weights, {{v.at[0], v.at[1]}}, sums_[d]);
        mma_halves(weights, {{v.at[2], v.at[3]}}, sums_[d + 1]);
      }
    }
  }

  TILEQ_DEVICE void write(bool whole) const {
    const float totals[2] = {softmax_.total(0), softmax_.total(1)};
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      const int query = tile_start() + lane_row() + 8 * h;
      if (query >= queries_) continue;
      float* to = whole ? a_.sums.out + head_of(query) * a_.head_size
                        : a_.sums.of(block_z(), head_of(query));
      // A sink joins last, where it cannot push the other weights below the range of fp16.
      const float sink = a_.sinks == nullptr || block_z() != 0
                             ? -INFINITY
                             : load<float>(a_.sinks + own_head(query));
      const float largest = fmaxf(softmax_.largest[h], sink);
      const float fade = power_of_two(softmax_.largest[h] - largest);
      const float total = fmaf(totals[h], fade, power_of_two(sink - largest));
      const float scale = whole ? fade / total : fade;
      TILEQ_UNROLLED
      for (int i = 0; i < kColumns / 4; ++i) {
        const int j = first_column() + i / 2 * 8 + 2 * lane_column() + i % 2;
        if (j < a_.head_size) store(to + j, sums_[i / 2][2 * h + i % 2] * scale);
      }
      if (!whole && lane_column() == 0 && first_column() == 0) {
        store(to + a_.head_size, largest);
        store(to + a_.head_size + 1, total);
      }
    }
  }

  TILEQ_DEVICE void merge(int splits) const {
    sync_block();
    if (warp_index() == 0) {
      const bool is_last =
          is_last_to_arrive(a_.counters + block_x() * a_.key_heads + block_y(), splits);
      if (lane_index() == 0) store(shared_memory(), is_last ? 1 : 0);
    }
    sync_block();
    if (load<int>(shared_memory()) == 0) return;
    constexpr int kPieces = (kSize - 1) / (4 * kWarpLanes) + 1;
    TILEQ_ROLLED
    for (int i = warp_index(); i < queries_ * kPieces; i += kAttentionWarps)
      merge_splits(a_.sums, splits, head_of(i / kPieces), i % kPieces * 4 * kWarpLanes);
  }

  const AttentionArguments& a_;
  int sharing_;
  PartView part_;
  int first_query_;
  int queries_;
  RunningSoftmax softmax_;
  float sums_[kColumns / 8][4] = {};
};

// Block (x, y, z) takes some of one part's queries of key head y, and split z of their positions.
template <int kSize>
struct Attend {
  using Arguments = AttentionArguments;
  static constexpr const char* kName = "attend";
  static constexpr int kThreads = kAttentionWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) { QueryBlock<kSize>(a).run(); }
};

}  // namespace tileq::cuda::TILEQ_TARGET
