#include "tools/tokenizer/bpe.h"

#include <limits>
#include <queue>

#include "base/error.h"

namespace tileq {
namespace {

constexpr int32_t kNone = -1;

// Visible Latin-1 characters stand for themselves. The other bytes take U+0100 onwards, in order.
const std::array<std::string, 256>& byte_spellings() {
  static const auto spellings = [] {
    std::array<std::string, 256> result;
    int next = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const int code = visible ? byte : next++;
      result[byte] = code < 0x80 ? std::string{static_cast<char>(code)}
                                 : std::string{static_cast<char>(0xC0 | code >> 6),
                                               static_cast<char>(0x80 | (code & 0x3F))};
    }
    return result;
  }();
  return spellings;
}

uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) spelling += byte_spellings()[static_cast<uint8_t>(byte)];
  return spelling;
}

std::string unspell_bytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    size_t byte = 0;
    while (byte < 256 && !spelling.starts_with(byte_spellings()[byte])) ++byte;
    bytes += byte < 256 ? static_cast<char>(byte) : spelling[0];
    spelling.remove_prefix(byte < 256 ? byte_spellings()[byte].size() : 1);
  }
  return bytes;
}

Bpe::Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges,
         bool ignore_merges) {
  std::unordered_map<std::string, int32_t> ids(tokens.size());
  for (size_t id = 0; id < tokens.size(); ++id) ids.emplace(tokens[id], id);
  const auto id_of = [&](const std::string& token) {
    const auto found = ids.find(token);
    return found == ids.end() ? kNone : found->second;
  };
  for (int byte = 0; byte < 256; ++byte) byte_ids_[byte] = id_of(byte_spellings()[byte]);

  merges_.reserve(merges.size());
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const size_t space = merges[rank].find(' ', 1);
    if (space == std::string::npos) fail("the merge '", merges[rank], "' is not two tokens");
    const std::string left = merges[rank].substr(0, space);
    const std::string right = merges[rank].substr(space + 1);
    const Merge merge{static_cast<int32_t>(rank), id_of(left + right)};
    if (id_of(left) == kNone || id_of(right) == kNone || merge.result == kNone) {
      fail("the merge '", merges[rank], "' needs a token that is not in the vocabulary");
    }
    merges_[pair_key(id_of(left), id_of(right))] = merge;
  }
  if (ignore_merges) whole_words_ = std::move(ids);
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::append_tokens(std::string_view word, std::vector<int32_t>& out) const {
  if (!whole_words_.empty()) {
    const auto whole = whole_words_.find(spell_bytes(word));
    if (whole != whole_words_.end()) return out.push_back(whole->second);
  }
  if (word.size() >= std::numeric_limits<int32_t>::max()) {
    fail("a word of ", word.size(), " bytes is too long");
  }

  // A linked list, in which a merge keeps the left symbol and marks the right one as gone.
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
  };
  std::vector<Symbol> symbols;
  for (const char byte : word) {
    const auto place = static_cast<int32_t>(symbols.size());
    const int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
    if (id != kNone) symbols.push_back({id, place - 1, place + 1});
  }
  const auto count = static_cast<int32_t>(symbols.size());
  const auto merge_at = [&](int32_t place) {
    const bool has_pair = place >= 0 && symbols[place].next < count;
    return has_pair ? find_merge(symbols[place].id, symbols[symbols[place].next].id) : nullptr;
  };

  using Candidate = std::pair<int32_t, int32_t>;  // Rank, then place.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto consider = [&](int32_t place) {
    if (const Merge* merge = merge_at(place)) queue.emplace(merge->rank, place);
  };
  for (int32_t place = 0; place < count; ++place) consider(place);
  while (!queue.empty()) {
    const auto [rank, place] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(place);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the pair has changed since.
    Symbol& left = symbols[place];
    Symbol& right = symbols[left.next];
    left = {merge->result, left.previous, right.next};
    right.id = kNone;
    if (left.next < count) symbols[left.next].previous = place;
    consider(left.previous);
    consider(place);
  }
  for (int32_t place = 0; place < count; place = symbols[place].next) {
    out.push_back(symbols[place].id);
  }
}

}  // namespace tileq
