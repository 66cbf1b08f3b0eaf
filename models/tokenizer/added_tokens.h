// Tokens that are found in a text as they are spelled, before it is cut into words.
#pragma once

#include <functional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "models/tokenizer/token_trie.h"

namespace tileq {

class AddedTokens {
 public:
  // As in Hugging Face's tokenizers.
  struct Rules {
    bool lstrip = false;       // It swallows the white space before it.
    bool rstrip = false;       // And after it.
    bool single_word = false;  // It does not count next to a letter, a digit or an underscore.
  };
  using Filter = std::function<bool(int32_t id)>;
  using OnPlain = std::function<void(std::string_view text, bool is_first)>;

  void add(std::string_view text, int32_t id, Rules rules);

  // Appends the wanted tokens, and hands on the text between them, where there is any. `text` must
  // be valid UTF-8.
  void split(std::string_view text, const Filter& wanted, const OnPlain& on_plain,
             std::vector<int32_t>& out) const;

 private:
  TokenTrie trie_;
  std::unordered_map<int32_t, Rules> rules_;
};

}  // namespace tileq
