// Causal attention, a tile of 64 positions at a time, with the softmax kept up to date as it goes.
// Tiles start at multiples of 64, so a token's result does not depend on its batch.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/step.h"
#include "backends/cpu/tiled_cache.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kItemQueries = 48;
constexpr int64_t kAhead = 4;  // How many positions early keys and values are fetched.

// A work item: some queries of one sequence that share a key head.
struct Queries {
  float scaled[kItemQueries * kMaxHeadSize];
  float results[kItemQueries * kMaxHeadSize];
  float scores[kItemQueries * kScoreTile];
  float unpacked[kCacheGroup * kScoreTile];  // One group of a tile's q8_0 keys or values.
  Softmax states[kItemQueries];
  // Worked out once, since divisions for each tile would show.
  int64_t offsets[kItemQueries];  // In the input, and in the output.
  int64_t visible_from[kItemQueries];
  int64_t visible_to[kItemQueries];  // The position after the query's own.
  int64_t count;
};

// One head's vectors lie a whole row apart, further than the hardware looks ahead.
void prefetch(const float* vector, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(vector + i, 0, 2);
}

float factor_of(int exponent) {
  return exponent == CacheExponents::kNotFinite ? std::numeric_limits<float>::quiet_NaN()
                                                : std::bit_cast<float>(power_of_two_bits(exponent));
}

// Of the tile with that index.
int slots_before(int64_t position, int64_t index) {
  return static_cast<int>(std::clamp<int64_t>(position - index * kScoreTile, 0, kScoreTile));
}

class AttentionStep {
 public:
  AttentionStep(const op::Attention& attention, const Node& node, Builder& builder)
      : cache_(builder.named_states.use(attention.cache_name,
                                        [&] {
                                          return builder.add_state<TiledCache>(CacheShape{
                                              builder.width(node.inputs[1]) / attention.head_size,
                                              attention.head_size, attention.window,
                                              attention.cache_name});
                                        })),
        size_(attention.head_size),
        width_(node.width),
        key_heads_(builder.width(node.inputs[1]) / size_),
        sharing_(width_ / size_ / key_heads_),
        scale_(attention.scale != 0 ? attention.scale : 1 / std::sqrt(static_cast<float>(size_))),
        soft_cap_(attention.soft_cap),
        chunked_(attention.chunked),
        temperature_(attention.temperature),
        sinks_(builder.vector(attention.sinks)),
        kernels_(builder.kernels.floats) {}

  void operator()(const Pass& pass) const {
    const TiledCache& cache = pass.state<TiledCache>(cache_.index);
    if (cache_.is_first) store_batch(pass, cache);
    const auto items_of = [&](const SequencePart& part) {
      return ceil_div(part.count * sharing_, kItemQueries);
    };
    for_each_item(pass, items_of, [&](const SequencePart& part, int64_t head, int64_t item) {
      attend(pass, cache, part, head, item * kItemQueries);
    });
  }

 private:
  // body(part, key head, item), for each item below items_of(part).
  template <class Count, class Body>
  void for_each_item(const Pass& pass, const Count& items_of, const Body& body) const {
    int64_t total = 0;
    for (const SequencePart& part : pass.batch.parts) total += items_of(part);
    // A thread takes items mostly in order, so each search goes on from the one before.
    const SequencePart* part = pass.batch.parts.data();
    int64_t first = 0;
    pass.thread.worker.for_each(key_heads_ * total, [&](int64_t item) {
      if (item % total < first) {
        part = pass.batch.parts.data();
        first = 0;
      }
      while (item % total >= first + items_of(*part)) first += items_of(*part++);
      body(*part, item / total, item % total - first);
    });
  }

  void store_batch(const Pass& pass, const TiledCache& cache) const {
    // A batch may come round the ring to the tile that it began in, which one thread must write.
    const auto tiles_of = [&](const SequencePart& part) {
      return std::min(cache.tiles(), ceil_div(part.position % kScoreTile + part.count, kScoreTile));
    };
    for_each_item(pass, tiles_of, [&](const SequencePart& part, int64_t head, int64_t item) {
      for (int64_t index = part.position / kScoreTile + item;
           index * kScoreTile < part.position + part.count; index += cache.tiles()) {
        store(pass, cache, part, head, index);
      }
    });
  }

  void store(const Pass& pass, const TiledCache& cache, const SequencePart& part, int64_t head,
             int64_t index) const {
    const TiledCache::Tile tile = cache.tile(part.sequence, head, index);
    const auto source_of = [&](int64_t position) {
      return (pass.batch.order[part.first + position - part.position] * key_heads_ + head) * size_;
    };
    const int64_t end = std::min<int64_t>(part.position + part.count, (index + 1) * kScoreTile);
    for (int64_t position = std::max<int64_t>(part.position, index * kScoreTile); position < end;
         ++position) {
      if (position + kAhead < end) {
        prefetch(pass.in[1] + source_of(position + kAhead), size_);
        prefetch(pass.in[2] + source_of(position + kAhead), size_);
      }
      const int64_t slot = position % kScoreTile;
      const int key = store_key(pass.in[1] + source_of(position), tile.keys, slot);
      const int value =
          store_value(pass.in[2] + source_of(position), tile.values, slot, cache.padded_size());
      tile.exponents.slots[slot] = CacheExponents::of(key, value);
      tile.exponents.matter |= key != 0 || value != 0;
    }
  }

  // Both return the vector's exponent.
  int store_key(const float* x, const TiledCache::Vectors& keys, int64_t slot) const {
    const auto transpose = [size = size_](const auto& key, auto* column) {
      for (int64_t i = 0; i < size; ++i) column[i * kScoreTile] = key[i];
    };
    if (keys.scales == nullptr) {
      std::array<Half, kMaxHeadSize> key;
      const int exponent = kernels_.to_halves(x, size_, key.data());
      transpose(key, keys.halves() + slot);
      return exponent;
    }
    std::array<int8_t, kMaxHeadSize> key;
    const int exponent = kernels_.to_codes(x, size_, key.data(), keys.scales + slot);
    transpose(key, keys.codes() + slot);
    return exponent;
  }

  int store_value(const float* x, const TiledCache::Vectors& values, int64_t slot,
                  int64_t stride) const {
    return values.scales == nullptr
               ? kernels_.to_halves(x, size_, values.halves() + slot * stride)
               : kernels_.to_codes(x, size_, values.codes() + slot * stride, values.scales + slot);
  }

  float scale_at(int64_t position) const {
    if (temperature_.weight == 0) return scale_;
    const int64_t periods = (position + 1) / temperature_.period;
    return scale_ * (1 + temperature_.weight * std::log1p(static_cast<float>(periods)));
  }

  // A key head's queries are numbered by token, and then by query head.
  void attend(const Pass& pass, const TiledCache& cache, const SequencePart& part, int64_t head,
              int64_t first) const {
    auto& queries = pass.thread.scratch_as<Queries>();
    const int64_t count = queries.count = std::min(kItemQueries, part.count * sharing_ - first);
    const int64_t padded_size = cache.padded_size();
    for (int64_t q = 0; q < count; ++q) {
      const int64_t token = (first + q) / sharing_;
      const int64_t own_head = head * sharing_ + (first + q) % sharing_;
      queries.offsets[q] = pass.batch.order[part.first + token] * width_ + own_head * size_;
      const int64_t position = part.position + token;
      queries.visible_from[q] =
          chunked_ ? position - position % cache.window() : position + 1 - cache.window();
      queries.visible_to[q] = position + 1;
      queries.states[q] = sinks_.empty() ? Softmax{std::numeric_limits<float>::lowest(), 0}
                                         : Softmax{sinks_[own_head], 1};
      prefetch(pass.in[0] + queries.offsets[q], size_);
    }
    for (int64_t q = 0; q < count; ++q) {
      const float scale = scale_at(queries.visible_to[q] - 1);
      const float* query = pass.in[0] + queries.offsets[q];
      for (int64_t i = 0; i < size_; ++i) queries.scaled[q * size_ + i] = query[i] * scale;
    }
    std::fill_n(queries.results, count * padded_size, 0.0F);

    const int64_t start = std::max<int64_t>(0, queries.visible_from[0]);
    const int64_t end = queries.visible_to[count - 1];
    for (int64_t index = start / kScoreTile; index * kScoreTile < end; ++index) {
      const TiledCache::Tile tile = cache.tile(part.sequence, head, index);
      score(tile.keys, slots_before(end, index), queries);
      for (int64_t q = 0; q < count; ++q) {
        if ((index + 1) * kScoreTile >= end) prefetch(pass.out + queries.offsets[q], size_);
        weigh(tile.exponents, slots_before(queries.visible_from[q], index),
              slots_before(queries.visible_to[q], index), padded_size, queries, q);
      }
      add_values(tile.values, slots_before(end, index), padded_size, queries);
    }

    for (int64_t q = 0; q < count; ++q) {
      const float inverse = 1 / queries.states[q].sum;
      float* out = pass.out + queries.offsets[q];
      for (int64_t i = 0; i < size_; ++i) out[i] = queries.results[q * padded_size + i] * inverse;
    }
  }

  void score(const TiledCache::Vectors& keys, int64_t slots, Queries& queries) const {
    std::fill_n(queries.scores, queries.count * kScoreTile, 0.0F);
    const auto multiply = [&]<class Element>(const Element* w, int64_t first, int64_t depth,
                                             int64_t ahead) {
      kernels_.multiply(FloatProduct<Element>{.w = w,
                                              .w_stride = kScoreTile,
                                              .x = queries.scaled + first,
                                              .x_stride = size_,
                                              .out = queries.scores,
                                              .out_stride = kScoreTile,
                                              .tokens = queries.count,
                                              .width = round_up(slots, 16),
                                              .depth = depth,
                                              .ahead = ahead});
    };
    if (keys.scales == nullptr) return multiply(keys.halves(), 0, size_, size_ * kScoreTile);
    for (int64_t first = 0; first < size_; first += kCacheGroup) {
      const int64_t depth = std::min<int64_t>(kCacheGroup, size_ - first);
      kernels_.unpack_keys(keys.codes() + first * kScoreTile,
                           keys.scales + first / kCacheGroup * kScoreTile, depth, queries.unpacked);
      multiply(queries.unpacked, first, depth, 0);
    }
  }

  // Turns the scores of query `q` into the weights of the values. It sees the slots [from, to).
  void weigh(const TiledCache::Exponents& exponents, int from, int to, int64_t padded_size,
             Queries& queries, int64_t q) const {
    float* scores = queries.scores + q * kScoreTile;
    for (int i = from; exponents.matter && i < to; ++i)
      scores[i] *= factor_of(exponents.slots[i].key);
    if (soft_cap_ != 0)
      kernels_.map(Function::kSoftCap, soft_cap_, scores, scores, kScoreTile, scores);
    std::fill_n(scores, from, -std::numeric_limits<float>::infinity());
    kernels_.softmax_step(scores, to, queries.states[q], queries.results + q * padded_size,
                          padded_size);
    for (int i = from; exponents.matter && i < to; ++i)
      scores[i] *= factor_of(exponents.slots[i].value);
  }

  void add_values(const TiledCache::Vectors& values, int64_t slots, int64_t padded_size,
                  Queries& queries) const {
    const auto multiply = [&]<class Element>(const Element* w, int64_t stride, int64_t first,
                                             int64_t ahead) {
      kernels_.multiply(FloatProduct<Element>{.w = w,
                                              .w_stride = stride,
                                              .x = queries.scores,
                                              .x_stride = kScoreTile,
                                              .out = queries.results + first,
                                              .out_stride = padded_size,
                                              .tokens = queries.count,
                                              .width = std::min(stride, padded_size - first),
                                              .depth = slots,
                                              .ahead = ahead});
    };
    if (values.scales == nullptr)
      return multiply(values.halves(), padded_size, 0, padded_size * kScoreTile);
    for (int64_t first = 0; first < size_; first += kCacheGroup) {
      kernels_.unpack_values(values.codes() + first, padded_size,
                             values.scales + first / kCacheGroup * kScoreTile, slots,
                             queries.unpacked);
      multiply(queries.unpacked, kCacheGroup, first, 0);
    }
  }

  NamedStates::Use cache_;
  int64_t size_;
  int64_t width_;
  int64_t key_heads_;
  int64_t sharing_;  // Query heads for each key head.
  float scale_;
  float soft_cap_;
  bool chunked_;
  Temperature temperature_;
  std::vector<float> sinks_;
  FloatKernels kernels_;
};

}  // namespace

Step make_step(const op::Attention& attention, const Node& node, Builder& builder) {
  return AttentionStep(attention, node, builder);
}

}  // namespace tileq::cpu
