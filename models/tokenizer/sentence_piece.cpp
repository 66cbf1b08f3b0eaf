#include "models/tokenizer/sentence_piece.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "models/text/text.h"
#include "models/tokenizer/last_character.h"
#include "models/tokenizer/token_type.h"

namespace tileq {
namespace {

constexpr size_t kMaxPieceCharacters = 512;

// A character is merged under its code, above all ids, since it may have no token of its own.
constexpr auto kFirstCharacter = static_cast<int32_t>(kMaxVocabulary);

// For each score, how many are higher. Equal scores must tie, so that the leftmost pair wins.
std::vector<int32_t> ranks_of(const std::vector<double>& scores) {
  if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); })) {
    fail("tokenizer.ggml.scores holds a NaN");
  }
  std::vector<double> sorted = scores;
  std::ranges::sort(sorted, std::greater());
  std::vector<int32_t> ranks;
  ranks.reserve(scores.size());
  for (const double score : scores) {
    ranks.push_back(std::ranges::lower_bound(sorted, score, std::greater()) - sorted.begin());
  }
  return ranks;
}

}  // namespace

std::optional<uint8_t> byte_of_piece(std::string_view piece) {
  if (piece.size() != 6 || !piece.starts_with("<0x") || !piece.ends_with('>')) return {};
  uint8_t byte = 0;
  if (std::from_chars(&piece[3], &piece[5], byte, 16).ptr != &piece[5]) return {};
  return byte;
}

std::vector<std::pair<std::string_view, std::string_view>> cuts_of_piece(std::string_view piece) {
  check_utf8(piece);
  if (text_length(piece) > kMaxPieceCharacters) {
    fail("a piece of ", text_length(piece), " characters is above the limit of ",
         kMaxPieceCharacters);
  }
  std::vector<std::pair<std::string_view, std::string_view>> cuts;
  for (size_t i = 0; i < piece.size(); i += first_character(piece.substr(i)).bytes) {
    if (i > 0) cuts.emplace_back(piece.substr(0, i), piece.substr(i));
  }
  return cuts;
}

SentencePiece::SentencePiece(const std::vector<std::string>& tokens,
                             const std::vector<int64_t>& types, const std::vector<double>& scores) {
  if (scores.size() != tokens.size()) {
    fail("the tokenizer has ", tokens.size(), " tokens, but ", scores.size(), " scores");
  }
  find_bytes(tokens);
  std::unordered_map<std::string_view, int32_t> symbols(tokens.size());
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    if (types[id] == kNormalToken && !tokens[id].empty() && !byte_of_piece(tokens[id])) {
      symbols.emplace(tokens[id], id);
    }
  }
  const auto symbol_of = [&](std::string_view piece) {
    const Character first = first_character(piece);
    if (first.bytes == piece.size()) return kFirstCharacter + first.code;
    const auto found = symbols.find(piece);
    return found == symbols.end() ? -1 : found->second;
  };

  const std::vector<int32_t> ranks = ranks_of(scores);
  for (const auto& entry : symbols) {
    const int32_t id = entry.second;
    const auto cuts =
        concerning("token " + std::to_string(id), [&] { return cuts_of_piece(tokens[id]); });
    int32_t previous = first_character(tokens[id]).code;
    if (cuts.empty()) character_ids_[previous] = id;
    for (const auto& [left, right] : cuts) {
      const int32_t next = first_character(right).code;
      neighbours_.insert(pair_key(previous, next));
      previous = next;
      if (symbol_of(left) >= 0 && symbol_of(right) >= 0) {
        merges_.add(symbol_of(left), symbol_of(right), {ranks[id], id});
      }
    }
  }
}

SentencePiece::SentencePiece(const std::vector<std::string>& tokens,
                             const std::vector<std::string>& merges) {
  find_bytes(tokens);
  std::unordered_map<std::string_view, int32_t> symbols(tokens.size());
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    if (tokens[id].empty()) continue;
    concerning("token " + std::to_string(id), [&] { check_utf8(tokens[id]); });
    const Character first = first_character(tokens[id]);
    const bool is_character = first.bytes == tokens[id].size();
    if (is_character) character_ids_.emplace(first.code, id);
    symbols.emplace(tokens[id], is_character ? kFirstCharacter + first.code : id);
  }
  for (int32_t rank = 0; rank < std::ssize(merges); ++rank) {
    const std::string& merge = merges[rank];
    const auto symbol_of = [&](std::string_view piece) {
      const auto found = symbols.find(piece);
      if (found == symbols.end()) {
        fail("the merge '", merge, "' needs a token that is not in the vocabulary");
      }
      return found->second;
    };
    const auto [left, right] = halves_of(merge);
    if (byte_of_piece(left) || byte_of_piece(right)) {
      fail("the merge '", merge, "' joins a byte token, which is not supported");
    }
    merges_.add(symbol_of(left), symbol_of(right),
                {rank, symbol_of(std::string(left).append(right))});
    neighbours_.insert(
        pair_key(first_character(last_character(left)).code, first_character(right).code));
  }
}

void SentencePiece::find_bytes(const std::vector<std::string>& tokens) {
  byte_ids_.fill(-1);
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    if (const auto byte = byte_of_piece(tokens[id])) byte_ids_[*byte] = id;
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (byte_ids_[byte] < 0) {
      fail(
          fmt::format("the tokenizer cannot fall back to bytes: it has no token <0x{:02X}>", byte));
    }
  }
}

void SentencePiece::flush(std::vector<int32_t>& word, std::vector<int32_t>& out) const {
  merges_.apply(word);
  for (const int32_t symbol : word) {
    if (symbol < kFirstCharacter) {
      out.push_back(symbol);
      continue;
    }
    const int32_t code = symbol - kFirstCharacter;
    if (const auto found = character_ids_.find(code); found != character_ids_.end()) {
      out.push_back(found->second);
    } else {
      for (const char byte : to_utf8(code)) out.push_back(byte_ids_[static_cast<uint8_t>(byte)]);
    }
  }
  word.clear();
}

void SentencePiece::append_tokens(std::string_view text, std::vector<int32_t>& out) const {
  std::vector<int32_t> word;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (!word.empty() && !neighbours_.contains(pair_key(word.back() - kFirstCharacter, code))) {
      flush(word, out);
    }
    word.push_back(kFirstCharacter + code);
    text.remove_prefix(bytes);
  }
  flush(word, out);
}

}  // namespace tileq
