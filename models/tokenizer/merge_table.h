// The core of byte-pair encoding, whatever the symbols are.
#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tileq {

inline uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

// The two tokens of a merge, which has a space between them.
std::pair<std::string_view, std::string_view> halves_of(std::string_view merge);

class MergeTable {
 public:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  // Symbols are not negative.
  void add(int32_t left, int32_t right, Merge merge) { merges_[pair_key(left, right)] = merge; }

  // Merges the neighbours of the lowest rank, and of those the leftmost, until none can be merged
  // or only `fewest` symbols are left. Takes n log n time for n symbols.
  void apply(std::vector<int32_t>& word, int32_t fewest = 1) const;

 private:
  const Merge* find(int32_t left, int32_t right) const;

  std::unordered_map<uint64_t, Merge> merges_;
};

}  // namespace tileq
