// The product of a stack of experts. A pair is one token's use of one expert. Pairs are sorted by
// expert, so that each tile is unpacked once for all the tokens that chose it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/multiplier.h"

namespace tileq::cpu {

class Sorting {
 public:
  struct Pair {
    int32_t index;  // And so its row of the result.
    const Operands& operands;
    int64_t token;  // Among its expert's.
  };

  // A multiple of 64. It refuses more pairs than it can count.
  static int64_t bytes(int64_t experts, int64_t pairs);
  // It borrows that much memory, aligned to 64 bytes.
  Sorting(uint8_t* memory, int64_t experts, int64_t pairs);

  // Leaves out each pair for which `expert_of` is negative. `activations` has room for those of all
  // the pairs, and `out` a row for each.
  template <class ExpertOf>
  void sort(const Multiplier& multiplier, int64_t pairs, const ExpertOf& expert_of,
            uint8_t* activations, float* out) {
    std::ranges::fill(ends_, 0);
    for (int32_t pair = 0; pair < pairs; ++pair) {
      if (const int64_t expert = expert_of(pair); expert >= 0) ++ends_[expert];
    }
    lay_out(multiplier, activations, out);
    for (int32_t pair = 0; pair < pairs; ++pair) {
      if (const int64_t expert = expert_of(pair); expert >= 0) pairs_[ends_[expert]++] = pair;
    }
  }

  int64_t size() const { return size_; }
  Pair operator[](int64_t position) const;

  // Once each pair's activations are prepared.
  void multiply(const Multiplier& multiplier, const NodeShares& shares, const WorkQueue& queue,
                const ItemScratch& scratch) const;

 private:
  // The pairs of one expert, which are consecutive once sorted.
  struct Expert {
    int64_t first;
    Operands operands;
  };
  struct Segment {
    int32_t expert;  // In busy_.
    int32_t first_token;
    int32_t tokens;
  };

  static int64_t most_segments(int64_t experts, int64_t pairs);
  // Turns each expert's count in ends_ into its start.
  void lay_out(const Multiplier& multiplier, uint8_t* activations, float* out);

  std::span<Expert> busy_;  // Those that have any pairs.
  std::span<Segment> segments_;
  std::span<int32_t> ends_;  // Of each expert's pairs.
  int32_t* pairs_;
  int32_t size_ = 0;
};

}  // namespace tileq::cpu
