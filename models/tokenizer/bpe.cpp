#include "models/tokenizer/bpe.h"

#include <algorithm>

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
         bool ignore_merges, int32_t unknown) {
  std::unordered_map<std::string, int32_t> ids(tokens.size());
  for (size_t id = 0; id < tokens.size(); ++id) ids.emplace(tokens[id], id);
  const auto id_of = [&](const std::string& token) {
    const auto found = ids.find(token);
    return found == ids.end() ? kNone : found->second;
  };
  for (int byte = 0; byte < 256; ++byte) byte_ids_[byte] = id_of(byte_spellings()[byte]);
  std::ranges::replace(byte_ids_, kNone, unknown);

  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const size_t space = merges[rank].find(' ', 1);
    if (space == std::string::npos) fail("the merge '", merges[rank], "' is not two tokens");
    const std::string left = merges[rank].substr(0, space);
    const std::string right = merges[rank].substr(space + 1);
    const MergeTable::Merge merge{static_cast<int32_t>(rank), id_of(left + right)};
    if (id_of(left) == kNone || id_of(right) == kNone || merge.result == kNone) {
      fail("the merge '", merges[rank], "' needs a token that is not in the vocabulary");
    }
    merges_.add(id_of(left), id_of(right), merge);
  }
  if (ignore_merges) whole_words_ = std::move(ids);
}

void Bpe::append_tokens(std::string_view word, std::vector<int32_t>& out) const {
  if (!whole_words_.empty()) {
    const auto whole = whole_words_.find(spell_bytes(word));
    if (whole != whole_words_.end()) return out.push_back(whole->second);
  }
  std::vector<int32_t> symbols;
  for (const char byte : word) {
    const int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
    if (id != kNone) symbols.push_back(id);
  }
  merges_.apply(symbols);
  out.insert(out.end(), symbols.begin(), symbols.end());
}

}  // namespace tileq
