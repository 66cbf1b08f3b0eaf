#pragma once

#include <string_view>

namespace tileq {

// How a model_type bears on the class that transformers reads a tokenizer's files with.
struct TokenizerClass {
  std::string_view fallback{};  // Where the folder names none.
  // Whatever class it names, `fallback` reads the files. Without one, they are taken as they are.
  bool is_overruled = false;
};

}  // namespace tileq
