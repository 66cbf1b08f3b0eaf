#pragma once

#include <string_view>

namespace tileq {

// How a model_type bears on the class that transformers reads a tokenizer's files with.
struct TokenizerClass {
  std::string_view fallback{};  // Where the folder names none.
  bool is_overruled = false;    // Whatever class it names, the files are taken as they are.
};

}  // namespace tileq
