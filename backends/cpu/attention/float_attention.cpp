#include <limits>

#include "backends/cpu/attention/queries.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kMostQueries = FloatAttention::kMostQueries;
constexpr int64_t kSplitPositions = FloatAttention::kSplitPositions;
constexpr int64_t kHeaderBytes = 64;  // A partial result is a Softmax, and then its sums.

// Takes in the sums over other positions.
void merge(Softmax& state, float* sums, Softmax other, const float* other_sums, int64_t size) {
  const float top = std::max(state.largest, other.largest);
  const float own_fade = std::exp(state.largest - top);
  const float other_fade = std::exp(other.largest - top);
  state = {top, state.sum * own_fade + other.sum * other_fade};
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) sums[i] = sums[i] * own_fade + other_sums[i] * other_fade;
}

void normalize(Softmax state, float* sums, int64_t size) {
  const float inverse = 1 / state.sum;
  for (int64_t i = 0; i < size; ++i) sums[i] *= inverse;
}

// The queries of a work item, and their softmaxes over one split.
class Split {
 public:
  explicit Split(const QueryRange& range)
      : range_(range),
        kernels_(range.settings.kernels->floats),
        size_(range.settings.size),
        padded_size_(range.cache.padded_size()),
        own_(range.pass.thread.scratch_as<Scratch>()) {
    for (int64_t q = 0; q < range.count; ++q) {
      own_.queries[q] = range[q];
      prefetch_vector(range.input(query(q).index), size_);
    }
    for (int64_t q = 0; q < range.count; ++q) {
      const float* x = range.input(query(q).index);
      const float scale = query(q).scale;
      for (int64_t i = 0; i < size_; ++i) own_.scaled[q * size_ + i] = x[i] * scale;
    }
  }

  const Query& query(int64_t q) const { return own_.queries[q]; }
  Softmax state(int64_t q) const { return own_.states[q]; }
  const float* sums(int64_t q) const { return own_.sums + q * padded_size_; }
  // Of the positions that any of them sees.
  int64_t from() const { return query(0).from; }
  int64_t to() const { return query(range_.count - 1).to; }

  void attend(int64_t split) {
    std::fill_n(own_.states, range_.count, kEmptySoftmax);
    std::fill_n(own_.sums, range_.count * padded_size_, 0.0F);
    const int64_t end = std::min(to(), (split + 1) * kSplitPositions);
    for (int64_t index = std::max(from(), split * kSplitPositions) / kScoreTile;
         index * kScoreTile < end; ++index) {
      const TiledCache::Tile tile = range_.tile(index);
      lookahead_ = range_.cache.after(tile);
      score(tile.keys, slots_before(end, index));
      for (int64_t q = 0; q < range_.count; ++q)
        weigh(tile.exponents, slots_before(query(q).from, index), slots_before(query(q).to, index),
              q);
      add_values(tile.values, slots_before(end, index));
    }
  }

 private:
  struct Scratch {
    float scaled[kMostQueries * kMaxHeadSize];
    float sums[kMostQueries * kMaxHeadSize];
    float scores[kMostQueries * kScoreTile];
    // For q8_0: a tile's scales of values, and the weights times those of one group.
    float scales[kMaxHeadSize / kCacheGroup * kScoreTile];
    float scaled_weights[kMostQueries * kScoreTile];
    Softmax states[kMostQueries];
    Query queries[kMostQueries];
  };

  // Between them, a tile's products fetch the next tile.
  template <class Element>
  void multiply(FloatProduct<Element> product) {
    product.lookahead = lookahead_;
    kernels_.multiply(product);
    lookahead_.next = product.fetched_after(product.width * product.depth);
  }

  void score(const TiledCache::Vectors& keys, int64_t slots) {
    std::fill_n(own_.scores, range_.count * kScoreTile, 0.0F);
    const auto add = [&]<class Element>(const Element* w, int64_t first, int64_t depth,
                                        const Half* scales) {
      multiply<Element>({.w = {w + first * kScoreTile, kScoreTile},
                         .x = own_.scaled + first,
                         .x_stride = size_,
                         .out = own_.scores,
                         .out_stride = kScoreTile,
                         .tokens = range_.count,
                         .width = round_up(slots, 16),
                         .depth = depth,
                         .scales = scales});
    };
    if (keys.scales == nullptr) return add(keys.halves(), 0, size_, nullptr);
    for (int64_t first = 0; first < size_; first += kCacheGroup) {
      add(keys.codes(), first, std::min<int64_t>(kCacheGroup, size_ - first),
          keys.scales + first / kCacheGroup * kScoreTile);
    }
  }

  // Turns the scores of query `q` into the weights of the values. It sees the slots [from, to).
  void weigh(const TiledCache::Exponents& exponents, int from, int to, int64_t q) {
    float* scores = own_.scores + q * kScoreTile;
    for (int i = from; exponents.matter && i < to; ++i)
      scores[i] *= TiledCache::factor_of(exponents.slots[i].key);
    if (const float cap = range_.settings.soft_cap; cap != 0)
      kernels_.map(Function::kSoftCap, cap, scores, scores, kScoreTile, scores);
    std::fill_n(scores, from, -std::numeric_limits<float>::infinity());
    kernels_.softmax_step(scores, to, own_.states[q], own_.sums + q * padded_size_, padded_size_);
    for (int i = from; exponents.matter && i < to; ++i)
      scores[i] *= TiledCache::factor_of(exponents.slots[i].value);
  }

  void add_values(const TiledCache::Vectors& values, int64_t slots) {
    const auto add = [&]<class Element>(const Element* w, int64_t first, int64_t width,
                                        const float* weights) {
      multiply<Element>({.w = {w + first, padded_size_},
                         .x = weights,
                         .x_stride = kScoreTile,
                         .out = own_.sums + first,
                         .out_stride = padded_size_,
                         .tokens = range_.count,
                         .width = width,
                         .depth = slots});
    };
    if (values.scales == nullptr) return add(values.halves(), 0, padded_size_, own_.scores);
    static_assert(kScoreTile == kBlockRows);
    kernels_.widen({values.scales, kScoreTile}, ceil_div(size_, kCacheGroup), own_.scales);
    for (int64_t first = 0; first < size_; first += kCacheGroup) {
      const float* scales = own_.scales + first / kCacheGroup * kScoreTile;
      for (int64_t at = 0; at < range_.count * kScoreTile; at += kScoreTile) {
#pragma omp simd
        for (int i = 0; i < kScoreTile; ++i)
          own_.scaled_weights[at + i] = own_.scores[at + i] * scales[i];
      }
      add(values.codes(), first, std::min<int64_t>(kCacheGroup, padded_size_ - first),
          own_.scaled_weights);
    }
  }

  const QueryRange& range_;
  const FloatKernels& kernels_;
  int64_t size_;
  int64_t padded_size_;
  Scratch& own_;
  Lookahead lookahead_;
};

uint8_t* partial_of(const QueryRange& queries, const FloatAttention::Partials& partials,
                    const Query& query, int64_t split) {
  return partials.memory + (query.index * partials.splits + split) *
                               FloatAttention::partial_bytes(queries.settings.size);
}

}  // namespace

void FloatAttention::attend(const QueryRange& queries) {
  const int64_t size = queries.settings.size;
  Split own(queries);
  std::array<Softmax, kMostQueries> states;
  for (int64_t q = 0; q < queries.count; ++q) {
    states[q] = own.query(q).start;
    std::fill_n(queries.output(own.query(q).index), size, 0.0F);
  }
  for (int64_t split = own.from() / kSplitPositions; split * kSplitPositions < own.to(); ++split) {
    own.attend(split);
    for (int64_t q = 0; q < queries.count; ++q)
      merge(states[q], queries.output(own.query(q).index), own.state(q), own.sums(q), size);
  }
  for (int64_t q = 0; q < queries.count; ++q)
    normalize(states[q], queries.output(own.query(q).index), size);
}

int64_t FloatAttention::partial_bytes(int64_t head_size) {
  return kHeaderBytes + round_up(head_size * int64_t{sizeof(float)}, 64);
}

void FloatAttention::attend_split(const QueryRange& queries, int64_t split,
                                  const Partials& partials) {
  Split own(queries);
  own.attend(split);
  for (int64_t q = 0; q < queries.count; ++q) {
    uint8_t* partial = partial_of(queries, partials, own.query(q), split);
    store_as(partial, own.state(q));
    std::copy_n(own.sums(q), queries.settings.size,
                reinterpret_cast<float*>(partial + kHeaderBytes));
  }
}

void FloatAttention::merge_splits(const QueryRange& queries, const Partials& partials) {
  const int64_t size = queries.settings.size;
  for (int64_t q = 0; q < queries.count; ++q) {
    const Query query = queries[q];
    Softmax state = query.start;
    float* sums = queries.output(query.index);
    std::fill_n(sums, size, 0.0F);
    for (int64_t split = query.from / kSplitPositions; split * kSplitPositions < query.to;
         ++split) {
      const uint8_t* partial = partial_of(queries, partials, query, split);
      merge(state, sums, load_as<Softmax>(partial),
            reinterpret_cast<const float*>(partial + kHeaderBytes), size);
    }
    normalize(state, sums, size);
  }
}

}  // namespace tileq::cpu
