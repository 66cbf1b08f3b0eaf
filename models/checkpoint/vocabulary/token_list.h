#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "ggml/metadata.h"
#include "models/checkpoint/json_file.h"
#include "models/tokenizer/token_type.h"

namespace tileq {

// Embeddings are often padded beyond the vocabulary, and GGUF needs a token for each of their rows.
class TokenList {
 public:
  explicit TokenList(int64_t rows);

  // Refuses an id that has no embedding, and an id or a text that is taken.
  void define(int64_t id, const std::string& text, TokenType type);
  // All of tokenizer.json's `vocab`, with the types that `type_for` gives.
  void define_vocabulary(const Json& tokenizer,
                         const std::function<TokenType(const std::string&)>& type_for);
  // `token` is as tokenizer.json and tokenizer_config.json describe one. A text that is already a
  // token keeps its id. Llama 2's first tokenizer added a token that has no embedding; such ones
  // are left out.
  void define_added(int64_t id, const Json& token);
  void respell(int64_t id, const std::string& text) { set(id, text, type(id)); }
  void retype(int64_t id, TokenType type) { types_[id] = type; }
  // `metadata` must already name the architecture and the kind of tokenizer.
  void write(Metadata& metadata) const;

  int64_t size() const { return std::ssize(tokens_); }
  const std::string& text(int64_t id) const { return tokens_[id]; }
  TokenType type(int64_t id) const { return static_cast<TokenType>(types_[id]); }
  std::optional<int64_t> find(const std::string& text) const;
  // The id after the highest that is defined.
  int64_t next_id() const { return next_id_; }
  const std::set<std::string>& left_out() const { return left_out_; }

 private:
  void set(int64_t id, const std::string& text, TokenType type);

  std::vector<std::string> tokens_;
  std::vector<int32_t> types_;
  std::unordered_map<std::string, int64_t> ids_;
  int64_t next_id_ = 0;
  std::map<std::string, std::set<int32_t>> flagged_;  // By the GGUF key that lists them.
  std::set<std::string> left_out_;
};

}  // namespace tileq
