// SentencePiece's byte-pair encoding: of characters, by score or by a list, and falling back to
// bytes.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "models/tokenizer/merge_table.h"

namespace tileq {

// How pieces spell a space.
inline constexpr const char* kSpaceMark = "\u2581";

inline bool is_run_of_spaces(std::string_view text) {
  return !text.empty() && text.find_first_not_of(' ') == std::string_view::npos;
}

// The byte that a piece such as <0x0A> stands for.
std::optional<uint8_t> byte_of_piece(std::string_view piece);

// Every way to cut a piece in two between characters. Refuses one that is not UTF-8, or is longer
// than SentencePiece can train.
std::vector<std::pair<std::string_view, std::string_view>> cuts_of_piece(std::string_view piece);

class SentencePiece {
 public:
  // All by id. Only normal tokens are merged.
  SentencePiece(const std::vector<std::string>& tokens, const std::vector<int64_t>& types,
                const std::vector<double>& scores);
  // As in Hugging Face's: each merge is two tokens with a space between, best first.
  SentencePiece(const std::vector<std::string>& tokens, const std::vector<std::string>& merges);

  // `text` is valid UTF-8, with its spaces already marked. Takes n log n time for n bytes.
  void append_tokens(std::string_view text, std::vector<int32_t>& out) const;

 private:
  void find_bytes(const std::vector<std::string>& tokens);
  void flush(std::vector<int32_t>& word, std::vector<int32_t>& out) const;

  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<int32_t, int32_t> character_ids_;
  // The pairs of characters that are neighbours in some piece. Any other pair ends a word.
  std::unordered_set<uint64_t> neighbours_;
  MergeTable merges_;
};

}  // namespace tileq
