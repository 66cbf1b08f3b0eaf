// Latent attention on tensor cores, in the absorbed form. A block takes 16 queries, which are
// numbered by token and then by head, through 32 positions at a time.
//
// A latent is too long for one warp's registers. So each warp scores 8 of the positions, all warps
// take the same softmax of all the scores, and each sums a quarter of the latent's values.
#pragma once

#include "backends/cuda/kernels/cache.h"
#include "backends/cuda/kernels/softmax.h"

namespace tileq::cuda::TILEQ_TARGET {

inline constexpr int kLatentEach = kMaxLatentSize / kWarpLanes;

// For a warp: puts a token's latent and its turned key in the cache.
TILEQ_DEVICE void store_latent(const LatentArguments& a, int token) {
  const LatentRecord& record = a.record;
  uint8_t* to = a.record_at(load<int32_t>(a.batch.sequences + token),
                            load<int32_t>(a.batch.positions + token));
  int of_latent = 0;
  TILEQ_ROLLED
  for (int part = 0; part < 2; ++part) {
    const int size = part == 0 ? record.latent_size : record.turned_size;
    float x[kLatentEach];
    read_vector(part == 0 ? a.latents : a.turned_keys, token, 0, size, x);
    const int exponent = exponent_of(x);
    TILEQ_UNROLLED
    for (int i = 0; i < kLatentEach; ++i) {
      if (i * kWarpLanes >= size) break;
      const int element = part * record.turned_first() + i * kWarpLanes + lane_index();
      const float value = within_half(x[i], exponent);
      if (record.is_coded) {
        store_coded(value, to + record.element_at(element), to + record.scale_at(element));
      } else {
        store(to + record.element_at(element), static_cast<uint16_t>(pack_halves(value, 0)));
      }
    }
    if (part == 1 && lane_index() == 0)
      store(to + record.exponents_at(), CacheExponents::of(exponent, of_latent));
    of_latent = exponent;
  }
}

// A warp for each token.
struct StoreLatent {
  using Arguments = LatentArguments;
  static constexpr const char* kName = "store latent";
  static constexpr int kThreads = kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) { store_latent(a, block_x()); }
};

class LatentBlock {
  static constexpr int kPositions = kLatentPositions;
  // A warp sums every fourth group of 16 values.
  static constexpr int kGroups = kMaxLatentSize / 16 / kLatentWarps;

 public:
  TILEQ_DEVICE explicit LatentBlock(const LatentArguments& a)
      : a_(a),
        shared_(a.record),
        part_(load<PartView>(a.batch.parts + block_x() / a.part_blocks)),
        first_query_(block_x() % a.part_blocks * kLatentQueries),
        queries_(std::min(int{kLatentQueries}, part_.count * a.heads - first_query_)) {}

  TILEQ_DEVICE void run() {
    if (queries_ <= 0) return;
    const int steps = position_of(queries_ - 1) / kPositions + 1;
    const int split_steps = (steps + a_.sums.splits - 1) / a_.sums.splits;
    const int first = block_z() * split_steps;
    const int end = std::min(steps, first + split_steps);
    if (a_.stores && first < steps && end == steps) {
      // Blocks with other heads of the token store the same bytes.
      if (warp_index() == 0) store_latent(a_, token_of(0));
      sync_block();
    }
    if (first < end) stage_queries();
    TILEQ_ROLLED
    for (int step = first; step < end; ++step) {
      fetch(step);
      sync_block();
      score(step);
      sync_block();
      add_values(step);
      sync_block();
    }
    write();
  }

 private:
  TILEQ_DEVICE int position_of(int query) const {
    return part_.position + (first_query_ + query) / a_.heads;
  }
  TILEQ_DEVICE int token_of(int query) const {
    return load<int32_t>(a_.batch.order + part_.first + (first_query_ + query) / a_.heads);
  }
  TILEQ_DEVICE int own_head(int query) const { return (first_query_ + query) % a_.heads; }
  TILEQ_DEVICE const uint8_t* record(int step, int slot) const {
    return a_.record_at(part_.sequence, step * kPositions + slot);
  }
  TILEQ_DEVICE CacheExponents exponents(int step, int slot) const {
    return load<CacheExponents>(record(step, slot) + a_.record.exponents_at());
  }
  TILEQ_DEVICE int first_value(int group) const {
    return 16 * (group * kLatentWarps + warp_index());
  }

  // As the sum of two fp16, since scores can be in the hundreds.
  TILEQ_DEVICE void stage_part(int query, int part) const {
    const int size = part == 0 ? a_.record.latent_size : a_.record.turned_size;
    const int own = std::min(query, queries_ - 1);
    float x[kLatentEach];
    read_vector(part == 0 ? a_.queries : a_.turned_queries, token_of(own), own_head(own), size, x);
    TILEQ_UNROLLED
    for (float& value : x) value *= a_.score_scale;
    const int exponent = exponent_of(x);
    if (lane_index() == 0)
      store(shared_memory() + shared_.query_scale_at(query, part), scale_of(exponent));
    uint8_t* row = shared_memory() + shared_.query_at(query) + 2 * part * a_.record.turned_first();
    TILEQ_UNROLLED
    for (int i = 0; i < kLatentEach; ++i) {
      if (i * kWarpLanes >= size) break;
      const int j = i * kWarpLanes + lane_index();
      const float value = within_half(x[i], exponent);
      const uint32_t both = pack_halves(value, value - half_to_float(pack_halves(value, 0)));
      store(row + 2 * j, static_cast<uint16_t>(both));
      store(row + kLatentQueries * shared_.pitch + 2 * j, static_cast<uint16_t>(both >> 16));
    }
  }

  // The last query fills the rows that are left over.
  TILEQ_DEVICE void stage_queries() const {
    TILEQ_ROLLED
    for (int i = warp_index(); i < 2 * kLatentQueries; i += kLatentWarps)
      stage_part(i % kLatentQueries, i / kLatentQueries);
  }

  // Brings a step's records to shared memory as fp16. Four threads share each, eight at a time.
  TILEQ_DEVICE void fetch(int step) const {
    const int slot = thread_index() / 4;
    const uint8_t* from = record(step, slot);
    uint8_t* to = shared_memory() + shared_.position_at(slot);
    TILEQ_ROLLED
    for (int element = thread_index() % 4 * 8; element < a_.record.elements(); element += 32) {
      if (!a_.record.is_coded) {
        copy_async(to + 2 * element, from + 2 * element);
        continue;
      }
      const auto codes = load<Words<2>>(from + element);
      const float scale = half_to_float(load<uint16_t>(from + a_.record.scale_at(element)));
      const auto value = [&](int i) {
        return scale * static_cast<float>(static_cast<int8_t>(codes.at[i / 4] >> (i % 4 * 8)));
      };
      Words<4> halves;
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) halves.at[i] = pack_halves(value(2 * i), value(2 * i + 1));
      store(to + 2 * element, halves);
    }
    commit_copies();
    wait_copies<0>();
  }

  // Of all queries with the warp's eight positions, over the elements [first, end).
  TILEQ_DEVICE void multiply(int first, int end, float (&sums)[4]) const {
    const int lane = lane_index();
    const uint8_t* query = shared_memory() + shared_.query_at(lane % 16) + lane / 16 * 16;
    const uint8_t* key =
        shared_memory() + shared_.position_at(8 * warp_index() + lane % 8) + lane / 8 * 16;
    TILEQ_ROLLED
    for (int at = 2 * first; at < 2 * end; at += 64) {
      const Words<4> k = load_matrices(key + at);
      TILEQ_UNROLLED
      for (int half = 0; half < 2; ++half) {
        const uint8_t* own = query + half * kLatentQueries * shared_.pitch + at;
        mma_halves(load_matrices(own), {{k.at[0], k.at[1]}}, sums);
        mma_halves(load_matrices(own + 32), {{k.at[2], k.at[3]}}, sums);
      }
    }
  }

  // A latent's exponent joins its score, which keeps its weight within fp16.
  TILEQ_DEVICE void score(int step) const {
    float plain[4] = {};
    float turned[4] = {};
    multiply(0, a_.record.turned_first(), plain);
    multiply(a_.record.turned_first(), a_.record.elements(), turned);
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const int query = lane_row() + i / 2 * 8;
      const int slot = 8 * warp_index() + 2 * lane_column() + i % 2;
      const CacheExponents own = exponents(step, slot);
      const auto query_scale = [&](int part) {
        return load<float>(shared_memory() + shared_.query_scale_at(query, part));
      };
      const float value = plain[i] * (query_scale(0) * two_to(own.value)) +
                          turned[i] * (query_scale(1) * scale_of(own.key));
      const bool is_seen = step * kPositions + slot <= position_of(query);
      store(shared_memory() + shared_.score_at(query, slot),
            is_seen ? value + static_cast<float>(own.value) : -INFINITY);
    }
  }

  TILEQ_DEVICE void add_values(int step) {
    float weights[kPositions / 8][4];
    float corrections[kPositions / 4];
    TILEQ_UNROLLED
    for (int i = 0; i < kPositions / 4; ++i) {
      const int slot = RunningSoftmax::position(i);
      corrections[i] = two_to(-exponents(step, slot).value);
      TILEQ_UNROLLED
      for (int h = 0; h < 2; ++h) {
        weights[i / 2][2 * h + i % 2] =
            load<float>(shared_memory() + shared_.score_at(lane_row() + 8 * h, slot));
      }
    }
    softmax_.weigh(0, weights, corrections, sums_);
    softmax_.weigh(1, weights, corrections, sums_);
    const uint8_t* value =
        shared_memory() + shared_.position_at(lane_index() % 16) + lane_index() / 16 * 16;
    TILEQ_UNROLLED
    for (int n = 0; n < kPositions / 8; n += 2) {
      const Words<4> packed = as_operand(weights[n], weights[n + 1]);
      TILEQ_UNROLLED
      for (int d = 0; d < 2 * kGroups; d += 2) {
        if (first_value(d / 2) >= a_.record.latent_size) continue;
        const Words<4> v =
            load_matrices_transposed(value + shared_.position_at(8 * n) + 2 * first_value(d / 2));
        mma_halves(packed, {{v.at[0], v.at[1]}}, sums_[d]);
        mma_halves(packed, {{v.at[2], v.at[3]}}, sums_[d + 1]);
      }
    }
  }

  TILEQ_DEVICE void write() const {
    const float totals[2] = {softmax_.total(0), softmax_.total(1)};
    const int size = a_.record.latent_size;
    const bool whole = a_.sums.splits == 1;
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      const int query = lane_row() + 8 * h;
      if (query >= queries_) continue;
      const int64_t head = int64_t{token_of(query)} * a_.heads + own_head(query);
      float* to = whole ? a_.sums.out + head * size : a_.sums.of(block_z(), head);
      const float scale = whole ? 1 / totals[h] : 1;
      TILEQ_UNROLLED
      for (int i = 0; i < 4 * kGroups; ++i) {
        const int j = first_value(i / 4) + i / 2 % 2 * 8 + 2 * lane_column() + i % 2;
        if (j < size) store(to + j, sums_[i / 2][2 * h + i % 2] * scale);
      }
      if (!whole && warp_index() == 0 && lane_column() == 0) {
        store(to + size, softmax_.largest[h]);
        store(to + size + 1, totals[h]);
      }
    }
  }

  const LatentArguments& a_;
  LatentShared shared_;
  PartView part_;
  int first_query_;
  int queries_;
  RunningSoftmax softmax_;
  float sums_[2 * kGroups][4] = {};
};

// Block (x, 0, z) takes some of one part's queries, and split z of their positions.
struct AttendToLatents {
  using Arguments = LatentArguments;
  static constexpr const char* kName = "attend to latents";
  static constexpr int kThreads = kLatentWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) { LatentBlock(a).run(); }
};

}  // namespace tileq::cuda::TILEQ_TARGET
