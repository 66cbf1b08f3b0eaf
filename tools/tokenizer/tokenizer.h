#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ggml/metadata.h"
#include "tools/tokenizer/bpe.h"
#include "tools/tokenizer/pre_tokenizer.h"

namespace tileq {

inline constexpr int64_t kMaxVocabulary = 1 << 22;

// The values of tokenizer.ggml.token_type.
enum TokenType : int32_t { kNormalToken = 1, kControlToken = 3, kUserToken = 4, kUnusedToken = 5 };

// Written only where a checkpoint differs from what its pre-tokenizer's name implies.
inline constexpr const char* kNfcKey = "tileq.tokenizer.nfc";
inline constexpr const char* kIgnoreMergesKey = "tileq.tokenizer.ignore_merges";

class Tokenizer {
 public:
  // From the tokenizer.ggml keys. Refuses a kind that it would not reproduce exactly.
  explicit Tokenizer(const Metadata& metadata);

  struct Options {
    bool add_bos = true;        // If the model wants one.
    bool parse_special = true;  // Whether text such as <|endoftext|> is that control token.
  };
  // Refuses text that is not UTF-8.
  std::vector<int32_t> encode(std::string_view text, const Options& options) const;

  // A token's bytes. They may be part of a character, and are none for control tokens.
  std::string decode(int32_t id) const;

  int64_t size() const { return std::ssize(tokens_); }
  std::optional<int32_t> added_bos() const { return add_bos_ ? bos_ : std::nullopt; }
  std::optional<int32_t> bos() const { return bos_; }
  bool ends_text(int32_t id) const;

 private:
  Tokenizer(const Metadata& metadata, const PreTokenizerKind& kind);
  void encode_plain(std::string_view text, std::vector<int32_t>& out) const;
  std::optional<int32_t> added_token_at(std::string_view text, bool parse_special) const;

  std::vector<std::string> tokens_;
  std::vector<int64_t> types_;
  PreTokenizer pre_tokenizer_;
  Bpe bpe_;
  bool nfc_;
  bool add_bos_;
  std::optional<int32_t> bos_;
  std::optional<int32_t> eos_;
  std::optional<int32_t> eot_;
  std::map<std::string, int32_t, std::less<>> added_;  // Tokens that are matched as plain text.
};

}  // namespace tileq
