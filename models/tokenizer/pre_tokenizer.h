// Cuts text into the words within which tokens are merged.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tileq {

struct PreTokenizerKind {
  std::vector<std::string> names;  // Values of tokenizer.ggml.pre. The first is the one we write.
  // As tokenizer.json spells them. Each cuts the pieces of the one before at both ends of its
  // matches.
  std::vector<std::string> patterns;
  bool nfc = false;            // The text is normalized first.
  bool ignore_merges = false;  // A word that is a token is taken whole.
  bool add_bos = false;        // Where the file does not say.
  bool by_rank = false;        // As in tiktoken, the ids give the order of merges.
  bool needs_sign = false;     // It is written only for the TokenFamily that names it.
};

// What Hugging Face's ByteLevel and Digits steps cut at.
inline constexpr const char* kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr const char* kDigitPattern = R"(\p{N})";

const std::vector<PreTokenizerKind>& pre_tokenizer_kinds();

// By any of its names. Null if there is none.
const PreTokenizerKind* find_pre_tokenizer(const std::string& name);

// The first name of each, for messages.
std::string pre_tokenizer_names();

class PreTokenizer {
 public:
  using OnWord = std::function<void(std::string_view)>;

  explicit PreTokenizer(const PreTokenizerKind& kind);

  // `text` must be valid UTF-8.
  void split(std::string_view text, const OnWord& on_word) const;

 private:
  struct Pattern;
  // `older` is what with_older_characters makes of `text`.
  void split(std::string_view text, const char* older, size_t level, const OnWord& on_word) const;

  std::vector<std::shared_ptr<const Pattern>> patterns_;
};

}  // namespace tileq
