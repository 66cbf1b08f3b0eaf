// Causal attention, a tile of 64 positions at a time, with the softmax kept up to date as it goes.
// Tiles start at multiples of 64, so a token's result does not depend on its batch.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/step.h"
#include "base/error.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kItemQueries = 48;
constexpr int64_t kAhead = 4;  // How many positions early keys and values are fetched.

struct Scratch {
  float queries[kItemQueries * kMaxHeadSize];
  float results[kItemQueries * kMaxHeadSize];
  float scores[kItemQueries * kScoreTile];
  Softmax states[kItemQueries];
};

// What a tile's halves are to be multiplied by, for each position: see backends/half_range.h.
struct TileScales {
  std::array<float, kScoreTile> keys;
  std::array<float, kScoreTile> values;
  bool matter;  // Whether any has been other than 1.
};

// One head's vectors lie a whole row apart, further than the hardware looks ahead.
void prefetch(const float* vector, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(vector + i, 0, 2);
}

class AttentionStep {
 public:
  AttentionStep(const op::Attention& attention, const Node& node, Builder& builder)
      : size_(attention.head_size),
        window_(attention.window > 0 ? attention.window : builder.limits.context),
        padded_size_(round_up(size_, 16)),
        width_(node.width),
        key_heads_(builder.width(node.inputs[1]) / size_),
        sharing_(width_ / size_ / key_heads_),
        tiles_(ceil_div(builder.limits.context, kScoreTile)),
        scale_(attention.scale != 0 ? attention.scale : 1 / std::sqrt(static_cast<float>(size_))),
        soft_cap_(attention.soft_cap),
        sinks_(builder.vector(attention.sinks)),
        kernels_(builder.kernels.floats) {
    cache_ = std::make_shared<Buffer>(
        checked_product(key_heads_ * tiles_, tile_halves() * int64_t{sizeof(Half)}));
    scales_ = std::make_shared<Buffer>(key_heads_ * tiles_ * int64_t{sizeof(TileScales)});
    builder.memory.cache += cache_->size() + scales_->size();
  }

  void operator()(const Pass& pass) const {
    const int64_t first_tile = pass.batch.position / kScoreTile;
    const int64_t touched = ceil_div(pass.batch.position + pass.rows, kScoreTile) - first_tile;
    pass.thread.worker.for_each(key_heads_ * touched, [&](int64_t item) {
      store(pass, item / touched, first_tile + item % touched);
    });

    // A key head's queries are numbered by token, and then by query head.
    const int64_t queries = pass.rows * sharing_;
    const int64_t parts = ceil_div(queries, kItemQueries);
    pass.thread.worker.for_each(key_heads_ * parts, [&](int64_t item) {
      const int64_t first = item % parts * kItemQueries;
      attend(pass, item / parts, first, std::min(kItemQueries, queries - first));
    });
  }

 private:
  // A tile holds its keys as [size][position], then its values as [position][padded size]. Both are
  // then the right-hand side of a FloatProduct.
  int64_t tile_halves() const { return (size_ + padded_size_) * kScoreTile; }
  Half* keys(int64_t head, int64_t tile) const {
    return cache_->data<Half>() + (head * tiles_ + tile) * tile_halves();
  }
  Half* values(int64_t head, int64_t tile) const { return keys(head, tile) + size_ * kScoreTile; }
  TileScales& scales(int64_t head, int64_t tile) const {
    return scales_->data<TileScales>()[head * tiles_ + tile];
  }

  void store(const Pass& pass, int64_t head, int64_t tile) const {
    const int64_t start = pass.batch.position;
    const int64_t end = std::min(start + pass.rows, (tile + 1) * kScoreTile);
    std::array<Half, kMaxHeadSize> key;
    TileScales& own = scales(head, tile);
    for (int64_t position = std::max(start, tile * kScoreTile); position < end; ++position) {
      const int64_t source = ((position - start) * key_heads_ + head) * size_;
      const int64_t slot = position % kScoreTile;
      if (position + kAhead < end) {
        prefetch(pass.in[1] + source + kAhead * key_heads_ * size_, size_);
        prefetch(pass.in[2] + source + kAhead * key_heads_ * size_, size_);
      }
      own.keys[slot] = kernels_.to_halves(pass.in[1] + source, size_, key.data());
      Half* column = keys(head, tile) + slot;
      for (int64_t i = 0; i < size_; ++i) column[i * kScoreTile] = key[i];
      own.values[slot] =
          kernels_.to_halves(pass.in[2] + source, size_, values(head, tile) + slot * padded_size_);
      own.matter |= own.keys[slot] != 1 || own.values[slot] != 1;
    }
  }

  void attend(const Pass& pass, int64_t head, int64_t first, int64_t count) const {
    auto& scratch = pass.thread.scratch_as<Scratch>();
    // Once, since divisions for each tile would show.
    std::array<int64_t, kItemQueries> offsets;
    std::array<int64_t, kItemQueries> visible_to;
    for (int64_t q = 0; q < count; ++q) {
      const int64_t token = (first + q) / sharing_;
      offsets[q] = token * width_ + (head * sharing_ + (first + q) % sharing_) * size_;
      visible_to[q] = pass.batch.position + token + 1;
      prefetch(pass.in[0] + offsets[q], size_);
    }
    const auto visible_from = [&](int64_t q) {
      return std::max<int64_t>(0, visible_to[q] - window_);
    };

    const float scale = scale_;
    for (int64_t q = 0; q < count; ++q) {
      const float* query = pass.in[0] + offsets[q];
      for (int64_t i = 0; i < size_; ++i) scratch.queries[q * size_ + i] = query[i] * scale;
      scratch.states[q] = sinks_.empty() ? Softmax{std::numeric_limits<float>::lowest(), 0}
                                         : Softmax{sinks_[offsets[q] % width_ / size_], 1};
    }
    std::fill_n(scratch.results, count * padded_size_, 0.0F);

    const int64_t end = visible_to[count - 1];
    for (int64_t tile = visible_from(0) / kScoreTile; tile * kScoreTile < end; ++tile) {
      const auto slots_before = [&](int64_t position) {
        return static_cast<int>(std::clamp<int64_t>(position - tile * kScoreTile, 0, kScoreTile));
      };
      const int64_t positions = slots_before(end);
      std::fill_n(scratch.scores, count * kScoreTile, 0.0F);
      kernels_.multiply_f16({.w = keys(head, tile),
                             .w_stride = kScoreTile,
                             .x = scratch.queries,
                             .x_stride = size_,
                             .out = scratch.scores,
                             .out_stride = kScoreTile,
                             .tokens = count,
                             .width = round_up(positions, 16),
                             .depth = size_,
                             .ahead = size_ * kScoreTile});
      const TileScales& own = scales(head, tile);
      for (int64_t q = 0; q < count; ++q) {
        if ((tile + 1) * kScoreTile >= end) prefetch(pass.out + offsets[q], size_);
        float* scores = scratch.scores + q * kScoreTile;
        const int from = slots_before(visible_from(q));
        const int to = slots_before(visible_to[q]);
        for (int i = from; own.matter && i < to; ++i) scores[i] *= own.keys[i];
        if (soft_cap_ != 0)
          kernels_.map(Function::kSoftCap, soft_cap_, scores, scores, kScoreTile, scores);
        std::fill_n(scores, from, -std::numeric_limits<float>::infinity());
        kernels_.softmax_step(scores, to, scratch.states[q], scratch.results + q * padded_size_,
                              padded_size_);
        for (int i = from; own.matter && i < to; ++i) scores[i] *= own.values[i];
      }
      kernels_.multiply_f16({.w = values(head, tile),
                             .w_stride = padded_size_,
                             .x = scratch.scores,
                             .x_stride = kScoreTile,
                             .out = scratch.results,
                             .out_stride = padded_size_,
                             .tokens = count,
                             .width = padded_size_,
                             .depth = positions,
                             .ahead = padded_size_ * kScoreTile});
    }

    for (int64_t q = 0; q < count; ++q) {
      const float inverse = 1 / scratch.states[q].sum;
      float* out = pass.out + offsets[q];
      for (int64_t i = 0; i < size_; ++i) out[i] = scratch.results[q * padded_size_ + i] * inverse;
    }
  }

  int64_t size_;
  int64_t window_;
  int64_t padded_size_;
  int64_t width_;
  int64_t key_heads_;
  int64_t sharing_;  // Query heads for each key head.
  int64_t tiles_;
  float scale_;
  float soft_cap_;
  std::vector<float> sinks_;
  FloatKernels kernels_;
  std::shared_ptr<Buffer> cache_;
  std::shared_ptr<Buffer> scales_;
};

}  // namespace

Step make_step(const op::Attention& attention, const Node& node, Builder& builder) {
  return AttentionStep(attention, node, builder);
}

}  // namespace tileq::cpu
