// Our libraries and those of the tokenizers package know different versions of Unicode. These
// functions give that package's results. Each takes valid UTF-8.
#pragma once

#include <string>
#include <string_view>

namespace tileq {

// Its patterns go by Unicode 16, and PCRE2 10.40's by Unicode 14. This replaces each character that
// came between by an older one of the same class and the same number of bytes.
std::string with_older_characters(std::string_view text);

// Its NFC goes by Unicode 9, so no later mark moves, joins a letter or lets another mark pass.
std::string to_older_nfc(std::string_view text);

}  // namespace tileq
