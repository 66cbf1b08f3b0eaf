#include "backends/cpu/multiplier.h"

#include <algorithm>

namespace tileq::cpu {
namespace {

constexpr int64_t kFewTokens = 128;  // Tokens.

// A range of blocks and all the tokens, cut into equal work items of at most the given size.
class Grid {
 public:
  Grid(int64_t first_block, int64_t end_block, int64_t group, int64_t tokens, int64_t most_tokens)
      : first_block_(first_block),
        end_block_(end_block),
        group_(group),
        tokens_(tokens),
        item_tokens_(even_part(tokens, most_tokens)) {}

  int64_t size() const { return groups() * ceil_div(tokens_, item_tokens_); }
  WorkItem operator[](int64_t index) const {
    const int64_t ranges = ceil_div(tokens_, item_tokens_);
    const int64_t block = first_block_ + index / ranges * group_;
    const int64_t token = index % ranges * item_tokens_;
    return {block, std::min(group_, end_block_ - block), token,
            std::min(item_tokens_, tokens_ - token)};
  }

 private:
  int64_t groups() const { return ceil_div(end_block_ - first_block_, group_); }

  int64_t first_block_;
  int64_t end_block_;
  int64_t group_;
  int64_t tokens_;
  int64_t item_tokens_;
};

}  // namespace

Multiplier::Multiplier(std::vector<Factor> factors, std::shared_ptr<const ColumnEnergies> energies,
                       std::optional<op::Map> finish, const Options& options, bool sensitive)
    : factors_(std::move(factors)),
      energies_(std::move(energies)),
      finish_(finish),
      options_(options),
      kernels_(kernels_for(options.isa)),
      spans_(ceil_div(columns(), kSpanWeights)) {
  for (const Factor& factor : factors_) {
    if (factor.matrix->is_in_place()) block_room_ = round_up(factor.matrix->block_bytes(), 64);
  }
  if (!first().format().is_coded()) return;
  if (sensitive && options.precision == Precision::kFast && !options.method) {
    options_.method = Method::kDirect;
  }
  unpackers_ = kernels_.unpackers(PanelLayout::of(first().format().coding));
}

Plan Multiplier::plan(int64_t tokens) const {
  return choose_plan(first().format(), options_.isa, options_.precision, tokens, options_.method);
}

void Multiplier::quantize(const Operands& operands, int64_t token, const float* row,
                          int64_t first_span, int64_t spans) const {
  const float* energies = &energies_->values()[operands.expert * columns()];
  for (int64_t span = first_span; span < std::min(spans_, first_span + spans); ++span) {
    const int64_t column = span * kSpanWeights;
    operands.quantized.fill(kernels_, operands.plan.activations, row + column, energies + column,
                            span_weights(columns(), column), span * operands.tokens + token);
  }
}

void Multiplier::quantize(const Operands& operands, const WorkQueue& queue) const {
  constexpr int64_t kItemSpans = 16;
  const int64_t parts = ceil_div(spans_, kItemSpans);
  queue.take(operands.tokens * parts, [&](int64_t item) {
    const int64_t token = item / parts;
    quantize(operands, token, operands.x + token * columns(), item % parts * kItemSpans,
             kItemSpans);
  });
}

void Multiplier::multiply(const Operands& operands, const WorkQueue& queue,
                          const ItemScratch& scratch) const {
  // Few tokens are bound by memory, so each thread streams through consecutive blocks.
  if (operands.tokens <= kFewTokens) {
    return queue.take(blocks(), [&](int64_t block) {
      multiply(operands, WorkItem{block, 1, 0, operands.tokens}, scratch);
    });
  }
  // Large work items repay unpacking and the fetching of activations, but the threads end together
  // only if the last are small. A block in place would be packed again for each.
  const int64_t group = operands.plan.tiled ? kMaxItemBlocks / std::ssize(factors_) : 1;
  const int64_t last = block_room_ > 0 ? 0 : std::min(blocks(), group * queue.count);
  const Grid large(0, blocks() - last, group, operands.tokens, kMaxItemTokens);
  const Grid small(blocks() - last, blocks(), 1, operands.tokens, kFewTokens);
  queue.take_in_order(large.size() + small.size(), [&](int64_t item) {
    multiply(operands, item < large.size() ? large[item] : small[item - large.size()], scratch);
  });
}

void Multiplier::multiply(const Operands& operands, const WorkItem& item,
                          const ItemScratch& scratch) const {
  std::array<Block, kMaxItemBlocks> taken;
  size_t count = 0;
  for (int64_t b = item.first_block; b < item.first_block + item.blocks; ++b) {
    for (const Factor& factor : factors_) {
      taken[count] =
          factor.matrix->block(operands.expert * blocks() + b, scratch.room + count * block_room_);
      ++count;
    }
  }
  // Fetching the places of many tokens' results takes long enough to be worth hiding.
  std::array<Lookahead, kMaxItemBlocks> places;
  const int64_t hidden =
      operands.tokens > kFewTokens && operands.places == nullptr ? item.blocks : 0;
  const int64_t stride = rows() * int64_t{sizeof(float)};
  for (int64_t b = 0; b < hidden; ++b) {
    const auto* start = reinterpret_cast<const uint8_t*>(operands.out + item.first_token * rows() +
                                                         (item.first_block + b) * kBlockRows);
    places[b] = {start, start + item.tokens * stride, 64, stride};
  }
  const BlockProduct product{.kernels = kernels_,
                             .unpackers = unpackers_,
                             .format = first().format(),
                             .plan = operands.plan,
                             .blocks = std::span(taken).first(count),
                             .x = operands.x,
                             .quantized = operands.quantized,
                             .batch_tokens = operands.tokens,
                             .first_token = item.first_token,
                             .tokens = item.tokens,
                             .scratch = scratch.blocks,
                             .at_end = std::span(places).first(hidden)};
  cpu::multiply(product);
  write_results(operands, product, item.first_block * kBlockRows);
}

void Multiplier::write_results(const Operands& operands, const BlockProduct& product,
                               int64_t first_row) const {
  const FloatKernels& floats = kernels_.floats;
  const int64_t factors = std::ssize(factors_);
  const int64_t width = rows();
  for (int64_t t = 0; t < product.tokens; ++t) {
    const int64_t token = product.first_token + t;
    const int64_t start = width * (operands.places == nullptr ? token : operands.places[token]);
    for (int64_t b = 0, row = first_row; b < std::ssize(product.blocks);
         b += factors, row += kBlockRows) {
      const int64_t count = std::min<int64_t>(kBlockRows, width - row);
      const auto biased = [&](int64_t f) {
        float* sums = product.sums(b + f) + t * kBlockRows;
        const std::vector<float>& bias = factors_[f].bias;
        if (!bias.empty()) floats.add(sums, &bias[operands.expert * width + row], count, sums);
        return sums;
      };
      float* out = operands.out + start + row;
      const float* own = biased(0);
      if (!finish_) {
        std::copy_n(own, count, out);
      } else if (finish_->function == Function::kAdd) {
        // Each token's lie in another page, where the hardware would not look ahead.
        for (int i = 0; i < kBlockRows; i += 16)
          __builtin_prefetch(operands.addend + start + row + 4 * width + i);
        floats.add(operands.addend + start + row, own, count, out);
      } else {
        floats.map(finish_->function, finish_->parameter, own, factors > 1 ? biased(1) : own, count,
                   out);
      }
    }
  }
}

}  // namespace tileq::cpu
