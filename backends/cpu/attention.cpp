// Causal attention, a tile of 64 positions at a time, with the softmax kept up to date as it goes.
// Tiles start at multiples of 64, so a token's result does not depend on its batch.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/step.h"
#include "base/error.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kPieceQueries = 48;

struct Scratch {
  float queries[kPieceQueries * kMaxHeadSize];
  float results[kPieceQueries * kMaxHeadSize];
  float scores[kPieceQueries * kScoreTile];
  Softmax states[kPieceQueries];
};

class AttentionStep {
 public:
  AttentionStep(const op::Attention& attention, const Node& node, Builder& builder)
      : size_(attention.head_size),
        window_(attention.window > 0 ? attention.window : builder.limits.context),
        padded_size_(round_up(size_, 16)),
        width_(node.width),
        key_heads_(builder.graph.width(node.inputs[1]) / size_),
        sharing_(width_ / size_ / key_heads_),
        tiles_(ceil_div(builder.limits.context, kScoreTile)),
        kernels_(builder.kernels.floats) {
    cache_ = std::make_shared<Buffer>(
        checked_product(key_heads_ * tiles_, tile_halves() * int64_t{sizeof(Half)}));
    builder.memory.cache += cache_->size();
  }

  void operator()(const Pass& pass) const {
    const int64_t first_tile = pass.batch.position / kScoreTile;
    const int64_t touched = ceil_div(pass.batch.position + pass.rows, kScoreTile) - first_tile;
    pass.thread.worker.share(key_heads_ * touched, [&](int64_t item) {
      store(pass, item / touched, first_tile + item % touched);
    });

    // A key head's queries are numbered by token, and then by query head.
    const int64_t queries = pass.rows * sharing_;
    const int64_t pieces = ceil_div(queries, kPieceQueries);
    pass.thread.worker.share(key_heads_ * pieces, [&](int64_t item) {
      const int64_t first = item % pieces * kPieceQueries;
      attend(pass, item / pieces, first, std::min(kPieceQueries, queries - first));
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

  void store(const Pass& pass, int64_t head, int64_t tile) const {
    const int64_t start = pass.batch.position;
    const int64_t end = std::min(start + pass.rows, (tile + 1) * kScoreTile);
    std::array<Half, kMaxHeadSize> key;
    for (int64_t position = std::max(start, tile * kScoreTile); position < end; ++position) {
      const int64_t source = ((position - start) * key_heads_ + head) * size_;
      const int64_t slot = position % kScoreTile;
      kernels_.to_halves(pass.in[1] + source, size_, key.data());
      Half* column = keys(head, tile) + slot;
      for (int64_t i = 0; i < size_; ++i) column[i * kScoreTile] = key[i];
      kernels_.to_halves(pass.in[2] + source, size_, values(head, tile) + slot * padded_size_);
    }
  }

  void attend(const Pass& pass, int64_t head, int64_t first, int64_t count) const {
    auto& scratch = pass.thread.scratch_as<Scratch>();
    const auto offset_of = [&](int64_t q) {
      return (first + q) / sharing_ * width_ + (head * sharing_ + (first + q) % sharing_) * size_;
    };
    const auto visible_to = [&](int64_t q) {
      return pass.batch.position + (first + q) / sharing_ + 1;
    };
    const auto visible_from = [&](int64_t q) {
      return std::max<int64_t>(0, visible_to(q) - window_);
    };

    const float scale = 1 / std::sqrt(static_cast<float>(size_));
    for (int64_t q = 0; q < count; ++q) {
      const float* query = pass.in[0] + offset_of(q);
      for (int64_t i = 0; i < size_; ++i) scratch.queries[q * size_ + i] = query[i] * scale;
      scratch.states[q] = {std::numeric_limits<float>::lowest(), 0};
    }
    std::fill_n(scratch.results, count * padded_size_, 0.0F);

    const int64_t end = visible_to(count - 1);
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
      for (int64_t q = 0; q < count; ++q) {
        float* scores = scratch.scores + q * kScoreTile;
        std::fill_n(scores, slots_before(visible_from(q)), -std::numeric_limits<float>::infinity());
        kernels_.softmax_step(scores, slots_before(visible_to(q)), scratch.states[q],
                              scratch.results + q * padded_size_, padded_size_);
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
      float* out = pass.out + offset_of(q);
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
  FloatKernels kernels_;
  std::shared_ptr<Buffer> cache_;
};

}  // namespace

Step make_step(const op::Attention& attention, const Node& node, Builder& builder) {
  return AttentionStep(attention, node, builder);
}

}  // namespace tileq::cpu
