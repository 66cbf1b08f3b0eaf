// A work item of attention: consecutive queries of one sequence that share a key head, and the two
// ways to compute their results.
#pragma once

#include <algorithm>
#include <cmath>

#include "backends/cpu/attention/tiled_cache.h"
#include "backends/cpu/step.h"

namespace tileq::cpu {

struct AttentionSettings {
  int64_t size;   // Of a head.
  int64_t width;  // Of a token's queries, and of its results.
  int64_t key_heads;
  float scale;
  float soft_cap;
  bool chunked;
  Temperature temperature;
  std::vector<float> sinks;
  const Kernels* kernels;

  int64_t heads() const { return width / size; }
  int64_t sharing() const { return heads() / key_heads; }  // Query heads for each key head.
};

struct Query {
  int64_t index;  // token * heads + head, in the input and in the output.
  int64_t from;   // The first position that it sees.
  int64_t to;     // The one after its own.
  float scale;
  Softmax start;  // With any sink.
};

// A key head's queries are numbered by token, and then by query head.
struct QueryRange {
  const AttentionSettings& settings;
  const Pass& pass;
  const TiledCache& cache;
  const SequencePart& part;
  int64_t key_head;
  int64_t first;
  int64_t count;

  Query operator[](int64_t q) const;
  TiledCache::Tile tile(int64_t index) const { return cache.tile(part.sequence, key_head, index); }
  const float* input(int64_t index) const { return pass.in[0] + index * settings.size; }
  float* output(int64_t index) const { return pass.out + index * settings.size; }
};

// Of the tile with that index.
inline int slots_before(int64_t position, int64_t index) {
  return static_cast<int>(std::clamp<int64_t>(position - index * kScoreTile, 0, kScoreTile));
}

// In floats, straight from the cache. Each split of positions gets a softmax of its own, and
// those are merged in order. So the bits are the same whether one thread takes all splits or each
// takes one, and whatever else is in the batch.
struct FloatAttention {
  static constexpr int64_t kMostQueries = 48;
  static constexpr int64_t kSplitPositions = int64_t{8} * kScoreTile;
  // Only a batch of up to this many has its splits shared among threads.
  static constexpr int64_t kMostSharedTokens = 4;

  static void attend(const QueryRange& queries);

  // The same in two phases. `partials` has partial_bytes for each split of each query index, and
  // `splits` is how many each has room for.
  struct Partials {
    uint8_t* memory;
    int64_t splits;
  };
  static int64_t partial_bytes(int64_t head_size);
  static void attend_split(const QueryRange& queries, int64_t split, const Partials& partials);
  static void merge_splits(const QueryRange& queries, const Partials& partials);
};

// In pairs of int16, as kernels/packed.h describes. That is twice as fast, once enough queries
// share the packing of each tile of the cache.
struct PackedAttention {
  static constexpr int64_t kLeastQueries = kBlockLanes;
  static constexpr int64_t kMostQueries = int64_t{4} * kBlockLanes;

  static bool is_allowed(const Options& options) {
    return options.precision == Precision::kFast &&
           kernels_for(options.isa).packed.word_values == 2;
  }
  // For that many tokens of a sequence, up to position `end`. Short contexts gain nothing.
  static bool suits(int64_t tokens, int64_t end, int64_t sharing) {
    constexpr int64_t kLeastPositions = 256;
    return tokens > FloatAttention::kMostSharedTokens && tokens * sharing >= kLeastQueries &&
           end >= kLeastPositions;
  }
  static int64_t room_bytes(const AttentionSettings& settings);
  static void attend(const QueryRange& queries);
};

}  // namespace tileq::cpu
