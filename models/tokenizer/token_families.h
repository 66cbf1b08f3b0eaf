// What is known of a vocabulary from its chat format, which files leave unsaid or get wrong.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace tileq {

struct TokenFamily {
  std::string sign;  // An added token that only this family has.
  // The name under which other engines know its tokenizer, where the steps alone do not tell.
  std::string tokenizer_name{};
  std::string bos{};                   // Where the files name none.
  std::vector<std::string> endings{};  // Of a reply. The first two beside EOS are EOT and EOM.
  std::string false_ending{};          // It ends a reply in other formats, but not in this one.
  // Special tokens inside a reply. Other engines show them only if they are user tokens.
  std::vector<std::string> shown{};
};

// One whose fields are all empty, if the vocabulary has no family's sign.
const TokenFamily& token_family(const std::function<bool(const std::string& token)>& is_added);

}  // namespace tileq
