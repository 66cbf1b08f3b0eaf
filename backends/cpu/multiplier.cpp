#include "backends/cpu/multiplier.h"

#include <algorithm>

namespace tileq::cpu {
namespace {

constexpr int64_t kFewTokens = 128;
// With this many work items each, threads of uneven speed still end together.
constexpr int64_t kThreadItems = 4;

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
      request_{options.isa, options.precision, options.method, sensitive, columns()},
      kernels_(&kernels_for(options.isa)),
      spans_(ceil_div(columns(), kSpanWeights)) {
  for (const Factor& factor : factors_) {
    if (factor.matrix->is_in_place()) block_room_ = round_up(factor.matrix->span_bytes(), 64);
  }
  if (first().format().is_coded())
    unpackers_ = kernels_->unpackers(PanelLayout::of(first().format().coding));
}

int64_t Multiplier::block_parts(const Plan& plan, int64_t blocks, int threads) const {
  // A block in place would be packed again for each.
  const bool can_split = plan.kernel == Kernel::kRegisters && block_room_ == 0;
  return can_split && threads > 1 && blocks < kThreadItems * threads ? kBlockRowPanels : 1;
}

void Multiplier::prepare(const Operands& operands, int64_t token, const float* row,
                         int64_t first_span, int64_t spans) const {
  const std::span<const float> energies = energies_->values();
  for (int64_t span = first_span; span < std::min(spans_, first_span + spans); ++span) {
    const int64_t column = span * kSpanWeights;
    operands.activations.fill(
        *kernels_, operands.plan.activations, row + column,
        first().format().is_coded() ? &energies[operands.expert * columns() + column] : nullptr,
        span_weights(columns(), column), span * operands.tokens + token);
  }
}

void Multiplier::multiply(const Operands& operands, const WorkQueue& queue,
                          const ItemScratch& scratch) const {
  // Few tokens are bound by memory, so each thread streams through consecutive blocks. If there are
  // more threads than those, they share the tokens too, which unpacks the weights again.
  if (operands.tokens <= kFewTokens) {
    constexpr int64_t kLeastTokens = 32;
    const int64_t parts = block_parts(operands.plan, blocks(), queue.count);
    const int64_t wanted = block_room_ > 0 ? 1 : ceil_div(queue.count, blocks() * parts);
    const int64_t tokens = std::max(kLeastTokens, ceil_div(operands.tokens, wanted));
    const int64_t ranges = ceil_div(operands.tokens, tokens);
    return queue.take(blocks() * parts * ranges, [&](int64_t item) {
      const int64_t token = item % ranges * tokens;
      multiply(
          operands,
          WorkItem::part(item / ranges, parts, token, std::min(tokens, operands.tokens - token)),
          scratch);
    });
  }
  // Large work items repay unpacking and the fetching of activations, but the threads end together
  // only if the last are small. A block in place would be packed again for each.
  const int64_t group =
      operands.plan.kernel == Kernel::kRegisters ? 1 : kMaxItemBlocks / std::ssize(factors_);
  const int64_t last = block_room_ > 0 ? 0 : std::min(blocks(), group * queue.count);
  const Grid large(0, blocks() - last, group, operands.tokens, kMaxItemTokens);
  const Grid small(blocks() - last, blocks(), 1, operands.tokens, kFewTokens);
  queue.take_in_order(large.size() + small.size(), [&](int64_t item) {
    multiply(operands, item < large.size() ? large[item] : small[item - large.size()], scratch);
  });
}

void Multiplier::multiply(const Operands& operands, const WorkItem& item,
                          const ItemScratch& scratch) const {
  std::array<BlockSource, kMaxItemBlocks> taken;
  size_t count = 0;
  for (int64_t b = item.first_block; b < item.first_block + item.blocks; ++b) {
    for (const Factor& factor : factors_) {
      taken[count] = {factor.matrix.get(), operands.expert * blocks() + b,
                      scratch.room + count * block_room_, item.first_row, item.end_row};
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
  const BlockProduct product{.kernels = *kernels_,
                             .unpackers = unpackers_,
                             .format = first().format(),
                             .plan = operands.plan,
                             .columns = columns(),
                             .blocks = std::span(taken).first(count),
                             .activations = operands.activations,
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
  const FloatKernels& floats = kernels_->floats;
  const int64_t factors = std::ssize(factors_);
  const int64_t width = rows();
  const int skipped = product.blocks[0].first_row;
  const int item_rows = product.blocks[0].end_row - skipped;
  for (int64_t t = 0; t < product.tokens; ++t) {
    const int64_t token = product.first_token + t;
    const int64_t start = width * (operands.places == nullptr ? token : operands.places[token]);
    for (int64_t b = 0, row = first_row + skipped; b < std::ssize(product.blocks) && row < width;
         b += factors, row += kBlockRows) {
      const int64_t count = std::min<int64_t>(item_rows, width - row);
      const auto biased = [&](int64_t f) {
        float* sums = product.sums(b + f) + t * kBlockRows + skipped;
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
