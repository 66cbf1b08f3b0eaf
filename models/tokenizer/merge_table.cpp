#include "models/tokenizer/merge_table.h"

#include <limits>
#include <queue>

#include "base/error.h"

namespace tileq {

std::pair<std::string_view, std::string_view> halves_of(std::string_view merge) {
  const size_t space = merge.find(' ', 1);
  if (space == std::string_view::npos) fail("the merge '", merge, "' is not two tokens");
  return {merge.substr(0, space), merge.substr(space + 1)};
}

const MergeTable::Merge* MergeTable::find(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void MergeTable::apply(std::vector<int32_t>& word, int32_t fewest) const {
  if (word.size() >= std::numeric_limits<int32_t>::max()) {
    fail("a word of ", word.size(), " symbols is too long");
  }
  const auto count = static_cast<int32_t>(word.size());

  // A linked list, in which a merge keeps the left symbol and marks the right one as gone.
  constexpr int32_t kGone = -1;
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
  };
  std::vector<Symbol> symbols(count);
  for (int32_t place = 0; place < count; ++place) {
    symbols[place] = {word[place], place - 1, place + 1};
  }
  const auto merge_at = [&](int32_t place) {
    const bool has_pair = place >= 0 && symbols[place].next < count;
    return has_pair ? find(symbols[place].id, symbols[symbols[place].next].id) : nullptr;
  };

  using Candidate = std::pair<int32_t, int32_t>;  // Rank, then place.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto consider = [&](int32_t place) {
    if (const Merge* merge = merge_at(place)) queue.emplace(merge->rank, place);
  };
  for (int32_t place = 0; place < count; ++place) consider(place);
  for (int32_t remaining = count; remaining > fewest && !queue.empty();) {
    const auto [rank, place] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(place);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the pair has changed since.
    Symbol& left = symbols[place];
    Symbol& right = symbols[left.next];
    left = {merge->result, left.previous, right.next};
    right.id = kGone;
    --remaining;
    if (left.next < count) symbols[left.next].previous = place;
    consider(left.previous);
    consider(place);
  }
  word.clear();
  for (int32_t place = 0; place < count; place = symbols[place].next) {
    word.push_back(symbols[place].id);
  }
}

}  // namespace tileq
