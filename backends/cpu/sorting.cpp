#include "backends/cpu/sorting.h"

#include <memory>
#include <utility>

#include "base/error.h"

namespace tileq::cpu {

int64_t Sorting::most_segments(int64_t experts, int64_t pairs) {
  return experts + pairs / kMaxItemTokens;
}

int64_t Sorting::bytes(int64_t experts, int64_t pairs) {
  if (pairs > INT32_MAX) fail(pairs, " uses of experts are too many for one batch");
  return round_up(experts * int64_t{sizeof(Expert)} +
                      most_segments(experts, pairs) * int64_t{sizeof(Segment)} +
                      (experts + pairs) * int64_t{sizeof(int32_t)},
                  64);
}

Sorting::Sorting(uint8_t* memory, int64_t experts, int64_t pairs)
    : busy_(reinterpret_cast<Expert*>(memory), 0),
      segments_(reinterpret_cast<Segment*>(busy_.data() + experts), 0),
      ends_(reinterpret_cast<int32_t*>(segments_.data() + most_segments(experts, pairs)), experts),
      pairs_(ends_.data() + experts) {}

void Sorting::lay_out(const Multiplier& multiplier, uint8_t* activations, float* out) {
  const int64_t pair_bytes = ActivationBuffer::bytes(multiplier.spans());
  int32_t busy = 0;
  size_t segments = 0;
  size_ = 0;
  for (int64_t expert = 0; expert < std::ssize(ends_); ++expert) {
    const int32_t count = std::exchange(ends_[expert], size_);
    if (count == 0) continue;
    const auto most = static_cast<int32_t>(even_part(count, kMaxItemTokens));
    for (int32_t token = 0; token < count; token += most)
      std::construct_at(segments_.data() + segments++,
                        Segment{busy, token, std::min(most, count - token)});
    const Operands operands{
        .plan = multiplier.plan(count),
        .tokens = count,
        .activations = {activations + size_ * pair_bytes, count * multiplier.spans()},
        .out = out,
        .expert = expert,
        .places = pairs_ + size_};
    std::construct_at(busy_.data() + busy++, Expert{size_, operands});
    size_ += count;
  }
  busy_ = {busy_.data(), static_cast<size_t>(busy)};
  segments_ = {segments_.data(), segments};
}

Sorting::Pair Sorting::operator[](int64_t position) const {
  const Expert& expert = *(std::ranges::upper_bound(busy_, position, {}, &Expert::first) - 1);
  return {pairs_[position], expert.operands, position - expert.first};
}

// The work items are in the order of the nodes that hold their blocks, and then of the experts.
void Sorting::multiply(const Multiplier& multiplier, const NodeShares& shares,
                       const WorkQueue& queue, const ItemScratch& scratch) const {
  const int64_t segments = std::ssize(segments_);
  const int64_t blocks = multiplier.blocks();
  int64_t parts = kBlockRowPanels;
  for (const Expert& expert : busy_) {
    parts = std::min(parts,
                     multiplier.block_parts(expert.operands.plan, segments * blocks, queue.count));
  }
  queue.take(segments * blocks * parts, [&](int64_t item) {
    const int node = shares.node_of_block(item / (segments * parts), blocks);
    const int64_t first = shares.first_block(node, blocks) * parts;
    const int64_t size = shares.first_block(node + 1, blocks) * parts - first;
    const int64_t own = item - first * segments;
    const Segment& segment = segments_[own / size];
    multiplier.multiply(
        busy_[segment.expert].operands,
        WorkItem::part(first + own % size, parts, segment.first_token, segment.tokens), scratch);
  });
}

}  // namespace tileq::cpu
