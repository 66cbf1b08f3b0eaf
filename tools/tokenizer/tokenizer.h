#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ggml/metadata.h"
#include "tools/tokenizer/bpe.h"
#include "tools/tokenizer/pre_tokenizer.h"
#include "tools/tokenizer/sentence_piece.h"
#include "tools/tokenizer/token_trie.h"
#include "tools/tokenizer/token_type.h"

namespace tileq {

// Written only where a checkpoint differs from what its pre-tokenizer's name implies.
inline constexpr const char* kNfcKey = "tileq.tokenizer.nfc";
inline constexpr const char* kIgnoreMergesKey = "tileq.tokenizer.ignore_merges";
// The ids of the added tokens that swallow the white space after them.
inline constexpr const char* kRstripKey = "tileq.tokenizer.rstrip_ids";
// After which tokens SentencePiece's space prefix comes again: "added" (the default), "control" or
// "none".
inline constexpr const char* kPrefixAfterKey = "tileq.tokenizer.space_prefix_after";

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

  // A token's bytes. They may be part of a character, and are none for control tokens. The token
  // that starts a text loses the space that encoding puts in front.
  std::string decode(int32_t id, bool starts_text = false) const;

  int64_t size() const { return std::ssize(tokens_); }
  std::optional<int32_t> added_bos() const { return add_bos_ ? bos_ : std::nullopt; }
  std::optional<int32_t> bos() const { return bos_; }
  bool ends_text(int32_t id) const;

 private:
  struct ByteLevel {
    PreTokenizer pre_tokenizer;
    Bpe bpe;
    bool nfc;
    bool add_bos;  // Where the file does not say.
  };
  enum class PrefixAfter { kAdded, kControl, kNone };
  struct Pieces {
    SentencePiece model;
    bool space_prefix;
    PrefixAfter prefix_after;
  };
  using Kind = std::variant<ByteLevel, Pieces>;
  using Filter = std::function<bool(int32_t id)>;
  using OnPlain = std::function<void(std::string_view text, bool is_first)>;

  Kind read_kind(const Metadata& metadata) const;
  void read_rstrip(const Metadata& metadata);
  bool is_control(int32_t id) const;
  bool is_added(int32_t id) const;
  bool lies_within_text(int32_t id) const;
  void split_at_added(std::string_view text, const Filter& wanted, const OnPlain& on_plain,
                      std::vector<int32_t>& out) const;
  void encode_plain(std::string_view text, bool is_first, std::vector<int32_t>& out) const;

  std::vector<std::string> tokens_;
  std::vector<int64_t> types_;
  Kind kind_;
  bool add_bos_;
  std::optional<int32_t> bos_;
  std::optional<int32_t> eos_;
  std::optional<int32_t> eot_;
  TokenTrie added_;  // Tokens that are matched as plain text.
  std::set<int64_t> rstrip_;
};

}  // namespace tileq
