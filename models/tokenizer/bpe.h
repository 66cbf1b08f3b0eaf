// Byte-level byte-pair encoding.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "models/tokenizer/merge_table.h"

namespace tileq {

// Vocabularies spell each byte as one visible character.
std::string spell_bytes(std::string_view bytes);
std::string unspell_bytes(std::string_view spelling);

class Bpe {
 public:
  // Tokens as spelled, by id. Each merge is two of them with a space between, best first. As in
  // Hugging Face's, a byte that has no token becomes `unknown`, or is dropped if that is -1.
  Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges,
      bool ignore_merges, int32_t unknown);
  // As in tiktoken: any two normal tokens merge if they make a third, and the lowest id goes first.
  Bpe(const std::vector<std::string>& tokens, const std::vector<int64_t>& types,
      bool ignore_merges);

  // Takes n log n time for n bytes.
  void append_tokens(std::string_view word, std::vector<int32_t>& out) const;

  // The last merge in the making of each token that merges can make, in the order of `tokens`.
  // A token is made in one way only, so as a list these give the ids that the ranks give.
  std::vector<std::string> last_merges(const std::vector<std::string>& tokens) const;

 private:
  std::vector<int32_t> symbols_of(std::string_view word) const;

  std::array<int32_t, 256> byte_ids_{};
  MergeTable merges_;
  std::unordered_map<std::string, int32_t> whole_words_;  // Empty unless merges are ignored.
};

}  // namespace tileq
