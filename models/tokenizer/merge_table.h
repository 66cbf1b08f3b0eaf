// The core of byte-pair encoding, whatever the symbols are.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace tileq {

inline uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

class MergeTable {
 public:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  // Symbols are not negative.
  void add(int32_t left, int32_t right, Merge merge) { merges_[pair_key(left, right)] = merge; }

  // Merges the neighbours of the lowest rank, and of those the leftmost, until none can be merged.
  // Takes n log n time for n symbols.
  void apply(std::vector<int32_t>& word) const;

 private:
  const Merge* find(int32_t left, int32_t right) const;

  std::unordered_map<uint64_t, Merge> merges_;
};

}  // namespace tileq
