#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ggml/metadata.h"
#include "models/tokenizer/added_tokens.h"
#include "models/tokenizer/bpe.h"
#include "models/tokenizer/pre_tokenizer.h"
#include "models/tokenizer/sentence_piece.h"
#include "models/tokenizer/token_type.h"

namespace tileq {

// The values of tokenizer.ggml.model. They name kinds of tokenizer, which any architecture may use.
inline constexpr const char* kByteLevelKind = "gpt2";
inline constexpr const char* kPiecesKind = "llama";
// Pieces that are merged by a list, not by their scores.
inline constexpr const char* kMergedPiecesKind = "gemma4";

// Written only where a checkpoint differs from what its pre-tokenizer's name implies.
inline constexpr const char* kNfcKey = "tileq.tokenizer.nfc";
inline constexpr const char* kIgnoreMergesKey = "tileq.tokenizer.ignore_merges";
// Byte-level only: whether text gets a space in front, and the token for a byte that has none.
inline constexpr const char* kBytePrefixKey = "tileq.tokenizer.add_prefix_space";
inline constexpr const char* kUnknownByteKey = "tileq.tokenizer.unknown_byte_id";
// The ids of the added tokens that have each of AddedTokens::Rules.
inline constexpr const char* kLstripKey = "tileq.tokenizer.lstrip_ids";
inline constexpr const char* kRstripKey = "tileq.tokenizer.rstrip_ids";
inline constexpr const char* kSingleWordKey = "tileq.tokenizer.single_word_ids";
// The ids of those that are sought after the others, in the normalized text. Not for kPiecesKind.
inline constexpr const char* kNormalizedKey = "tileq.tokenizer.normalized_ids";
// True if the text of a control token is always plain text.
inline constexpr const char* kSplitSpecialKey = "tileq.tokenizer.split_special_tokens";
// Ids that end a text, where there are more than the keys for EOS, EOT and EOM can name.
inline constexpr const char* kStopIdsKey = "tileq.tokenizer.stop_ids";
// After which tokens SentencePiece's space prefix comes again: "added" (the default), "control" or
// "none".
inline constexpr const char* kPrefixAfterKey = "tileq.tokenizer.space_prefix_after";

// Whether engines take a token with this text to end a text or a turn, even if no key names it.
bool is_usual_ending(std::string_view token);

// True of SentencePiece keys whose scores are all equal, as llama.cpp's converter writes them from
// a folder without tokenizer.model. It never refuses.
bool lacks_merge_order(const Metadata& metadata);

class Tokenizer {
 public:
  // From the tokenizer.ggml keys. Refuses a kind that it would not reproduce exactly.
  explicit Tokenizer(const Metadata& metadata);

  struct Options {
    bool add_bos = true;        // If the model wants one.
    bool parse_special = true;  // Whether text such as <|endoftext|> is that control token.
    bool add_eos = false;  // If the model wants one. A text that is to be continued takes none.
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
    bool space_prefix;
    bool add_bos;  // Where the file does not say.
  };
  enum class PrefixAfter { kAdded, kControl, kNone };
  struct Pieces {
    SentencePiece model;
    bool space_prefix;
    PrefixAfter prefix_after;
    bool has_merges;
  };
  using Kind = std::variant<ByteLevel, Pieces>;

  Kind read_kind(const Metadata& metadata) const;
  void read_special_tokens(const Metadata& metadata);
  void read_endings(const Metadata& metadata);
  void read_added_tokens(const Metadata& metadata);
  std::set<int64_t> rstrip_ids(const Metadata& metadata) const;
  bool is_control(int32_t id) const;
  bool is_added(int32_t id) const;
  std::string normalize(std::string_view text, bool is_first) const;
  void encode_normalized(std::string_view text, std::vector<int32_t>& out) const;

  std::vector<std::string> tokens_;
  std::vector<int64_t> types_;
  Kind kind_;
  bool add_bos_ = false;
  bool parses_special_ = true;
  std::optional<int32_t> bos_;
  std::optional<int32_t> added_eos_;
  std::set<int64_t> stop_ids_;
  AddedTokens in_raw_text_;
  AddedTokens in_normalized_text_;
};

}  // namespace tileq
