#include "models/tokenizer/bpe.h"

#include <algorithm>

#include "base/error.h"
#include "models/tokenizer/token_type.h"

namespace tileq {
namespace {

constexpr int32_t kNone = -1;
constexpr size_t kMaxRankedBytes = 2048;  // As spelled. Trying every cut takes the square of it.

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
  static const auto wide_spellings = [] {
    std::unordered_map<std::string_view, char> result;
    for (int byte = 0; byte < 256; ++byte) {
      const std::string& each = byte_spellings()[byte];
      if (each.size() == 2) result.emplace(each, static_cast<char>(byte));
    }
    return result;
  }();
  std::string bytes;
  while (!spelling.empty()) {
    const auto wide = wide_spellings.find(spelling.substr(0, 2));
    bytes += wide == wide_spellings.end() ? spelling[0] : wide->second;
    spelling.remove_prefix(wide == wide_spellings.end() ? 1 : 2);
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
    const auto [left, right] = std::pair<std::string, std::string>(halves_of(merges[rank]));
    const MergeTable::Merge merge{static_cast<int32_t>(rank), id_of(left + right)};
    if (id_of(left) == kNone || id_of(right) == kNone || merge.result == kNone) {
      fail("the merge '", merges[rank], "' needs a token that is not in the vocabulary");
    }
    merges_.add(id_of(left), id_of(right), merge);
  }
  if (ignore_merges) whole_words_ = std::move(ids);
}

Bpe::Bpe(const std::vector<std::string>& tokens, const std::vector<int64_t>& types,
         bool ignore_merges) {
  std::unordered_map<std::string_view, int32_t> ids(tokens.size());
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    if (types[id] == kNormalToken) ids.emplace(tokens[id], id);
  }
  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids.find(byte_spellings()[byte]);
    if (found == ids.end()) fail("the vocabulary has no token for the byte ", byte);
    byte_ids_[byte] = found->second;
  }
  for (const auto& [token, id] : ids) {
    if (token.size() > kMaxRankedBytes) {
      fail("token ", id, " is spelled with ", token.size(), " bytes, above the limit of ",
           kMaxRankedBytes);
    }
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if ((token[cut] & 0xC0) == 0x80) continue;
      const auto left = ids.find(token.substr(0, cut));
      const auto right = left == ids.end() ? left : ids.find(token.substr(cut));
      if (right != ids.end()) merges_.add(left->second, right->second, {id, id});
    }
    if (ignore_merges) whole_words_.emplace(token, id);
  }
}

std::vector<int32_t> Bpe::symbols_of(std::string_view word) const {
  std::vector<int32_t> symbols;
  for (const char byte : word) {
    const int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
    if (id != kNone) symbols.push_back(id);
  }
  return symbols;
}

std::vector<std::string> Bpe::last_merges(const std::vector<std::string>& tokens) const {
  std::vector<std::string> merges;
  for (const std::string& token : tokens) {
    std::vector<int32_t> symbols = symbols_of(unspell_bytes(token));
    merges_.apply(symbols, 2);
    if (symbols.size() == 2) merges.push_back(tokens[symbols[0]] + ' ' + tokens[symbols[1]]);
  }
  return merges;
}

void Bpe::append_tokens(std::string_view word, std::vector<int32_t>& out) const {
  if (!whole_words_.empty()) {
    const auto whole = whole_words_.find(spell_bytes(word));
    if (whole != whole_words_.end()) return out.push_back(whole->second);
  }
  std::vector<int32_t> symbols = symbols_of(word);
  merges_.apply(symbols);
  out.insert(out.end(), symbols.begin(), symbols.end());
}

}  // namespace tileq
