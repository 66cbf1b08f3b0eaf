#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tileq {

// Finds the tokens that a text starts with, in one step for each byte that matches.
class TokenTrie {
 public:
  // Of two with one text, the first counts.
  void add(std::string_view token, int32_t id) {
    size_t node = 0;
    for (const char byte : token) {
      node = edges_.try_emplace(edge(node, byte), ids_.size()).first->second;
      if (node == ids_.size()) ids_.emplace_back();
    }
    if (!ids_[node]) ids_[node] = id;
  }

  struct Match {
    int32_t id;
    size_t bytes;
  };

  template <class Filter>
  std::optional<Match> longest(std::string_view text, const Filter& wanted) const {
    std::optional<Match> found;
    size_t node = 0;
    size_t bytes = 0;
    for (const char byte : text) {
      ++bytes;
      const auto next = edges_.find(edge(node, byte));
      if (next == edges_.end()) break;
      node = next->second;
      if (const auto id = ids_[node]; id && wanted(*id)) found = Match{*id, bytes};
    }
    return found;
  }

 private:
  static size_t edge(size_t node, char byte) { return node << 8 | static_cast<uint8_t>(byte); }

  std::unordered_map<size_t, size_t> edges_;
  std::vector<std::optional<int32_t>> ids_ = {std::nullopt};  // By node. The first is the root.
};

}  // namespace tileq
