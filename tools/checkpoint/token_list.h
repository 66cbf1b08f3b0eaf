#pragma once

#include <set>
#include <string>
#include <vector>

#include "ggml/metadata.h"
#include "tools/checkpoint/json_file.h"
#include "tools/tokenizer/token_type.h"

namespace tileq {

// Embeddings are often padded beyond the vocabulary, and GGUF needs a token for each of their rows.
struct TokenList {
  explicit TokenList(int64_t rows);

  // Refuses an id that has no embedding.
  void define(int64_t id, const std::string& text, TokenType type);
  // `token` is as tokenizer.json and tokenizer_config.json describe one. Llama 2's first
  // tokenizer added a token that has no embedding; such ones are left out.
  void define_added(int64_t id, const Json& token);
  void write(Metadata& metadata) const;

  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  std::set<int32_t> rstrip;
  std::set<std::string> left_out;
};

}  // namespace tileq
