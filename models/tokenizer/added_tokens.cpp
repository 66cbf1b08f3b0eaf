#include "models/tokenizer/added_tokens.h"

#include <utf8proc.h>

#include "models/text/text.h"
#include "models/tokenizer/last_character.h"

namespace tileq {
namespace {

std::string_view without_trailing_space(std::string_view text) {
  while (const size_t bytes = leading_space(last_character(text))) text.remove_suffix(bytes);
  return text;
}

// Letters, marks, digits, numerals made of letters, connectors and joiners, as in a regex's \w.
bool starts_with_word_character(std::string_view text) {
  if (text.empty()) return false;
  const int32_t code = first_character(text).code;
  const utf8proc_category_t category = utf8proc_category(code);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || code == 0x200C || code == 0x200D;
}

}  // namespace

void AddedTokens::add(std::string_view text, int32_t id, Rules rules) {
  trie_.add(text, id);
  rules_[id] = rules;
}

void AddedTokens::split(std::string_view text, const Filter& wanted, const OnPlain& on_plain,
                        std::vector<int32_t>& out) const {
  size_t done = 0;
  for (size_t i = 0; i < text.size() && !rules_.empty();) {
    const auto match = trie_.longest(text.substr(i), wanted);
    if (!match) {
      ++i;
      continue;
    }
    const Rules& rules = rules_.at(match->id);
    const size_t end = i + match->bytes;
    if (rules.single_word && (starts_with_word_character(last_character(text.substr(0, i))) ||
                              starts_with_word_character(text.substr(end)))) {
      i = end;
      continue;
    }
    std::string_view before = text.substr(done, i - done);
    if (rules.lstrip) before = without_trailing_space(before);
    if (!before.empty()) on_plain(before, done == 0);
    out.push_back(match->id);
    i = done = end + (rules.rstrip ? leading_space(text.substr(end)) : 0);
  }
  if (done < text.size()) on_plain(text.substr(done), done == 0);
}

}  // namespace tileq
