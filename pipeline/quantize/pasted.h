// Model cards give recipes as shell scripts around llama-quantize. These are read, and never run.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace tileq {

struct PastedRecipe {
  std::string rules;  // As parse_rules takes them.
  // The other flags of its command, each with the word after it, if that is no flag.
  std::map<std::string, std::string> flags{};
  std::string preset{};  // The command's TYPE, if it is one that tileq knows.
};

// Takes plain rules too. Refuses a script whose rules cannot be known without running it.
PastedRecipe read_pasted(std::string_view text);

}  // namespace tileq
