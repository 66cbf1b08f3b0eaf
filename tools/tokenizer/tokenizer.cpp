#include "tools/tokenizer/tokenizer.h"

#include <algorithm>

#include "tools/text/text.h"

namespace tileq {
namespace {

const PreTokenizerKind& kind_of(const Metadata& metadata) {
  const std::string model = metadata.text("tokenizer.ggml.model");
  if (model != "gpt2") {
    fail("the tokenizer is of the kind '", model, "', but tileq has only byte-level BPE ('gpt2')");
  }
  if (metadata.find("tokenizer.ggml.pre") == nullptr) {
    fail(
        "the tokenizer does not say how to split text: tokenizer.ggml.pre is missing. Convert the "
        "model again");
  }
  const std::string name = metadata.text("tokenizer.ggml.pre");
  for (const PreTokenizerKind& kind : pre_tokenizer_kinds()) {
    if (std::ranges::count(kind.names, name) > 0) return kind;
  }
  fail("the pre-tokenizer '", name, "' (tokenizer.ggml.pre) is unknown; tileq has ",
       pre_tokenizer_names());
}

}  // namespace

Tokenizer::Tokenizer(const Metadata& metadata) : Tokenizer(metadata, kind_of(metadata)) {}

Tokenizer::Tokenizer(const Metadata& metadata, const PreTokenizerKind& kind)
    : tokens_(metadata.texts("tokenizer.ggml.tokens", kMaxVocabulary)),
      types_(tokens_.size(), kNormalToken),
      pre_tokenizer_(kind),
      bpe_(tokens_, metadata.texts("tokenizer.ggml.merges", kMaxVocabulary),
           metadata.flag(kIgnoreMergesKey, kind.ignore_merges)),
      nfc_(metadata.flag(kNfcKey, kind.nfc)),
      add_bos_(metadata.flag("tokenizer.ggml.add_bos_token", kind.add_bos)) {
  if (metadata.find("tokenizer.ggml.token_type") != nullptr) {
    types_ = metadata.integers("tokenizer.ggml.token_type", kMaxVocabulary);
  }
  if (types_.size() != tokens_.size()) {
    fail("the tokenizer has ", tokens_.size(), " tokens, but ", types_.size(), " token types");
  }

  const auto special = [&](std::string_view role) -> std::optional<int32_t> {
    const std::string key = concat("tokenizer.ggml.", role, "_token_id");
    if (metadata.find(key) == nullptr) return {};
    return metadata.integer(key, 0, size() - 1);
  };
  bos_ = special("bos");
  eos_ = special("eos");
  eot_ = special("eot");
  if (add_bos_ && !bos_) {
    fail("the tokenizer adds a BOS token, but tokenizer.ggml.bos_token_id is missing");
  }

  for (int32_t id = 0; id < size(); ++id) {
    if ((types_[id] != kControlToken && types_[id] != kUserToken) || tokens_[id].empty()) continue;
    concerning(concat("token ", id), [&] { check_utf8(tokens_[id]); });
    added_.emplace(tokens_[id], id);
  }
}

// The longest one that `text` starts with.
std::optional<int32_t> Tokenizer::added_token_at(std::string_view text, bool parse_special) const {
  std::optional<int32_t> longest;
  for (size_t length = 1; length <= text.size(); ++length) {
    const auto found = added_.lower_bound(text.substr(0, length));
    if (found == added_.end() || !found->first.starts_with(text.substr(0, length))) break;
    if (found->first.size() == length && (parse_special || types_[found->second] == kUserToken)) {
      longest = found->second;
    }
  }
  return longest;
}

void Tokenizer::encode_plain(std::string_view text, std::vector<int32_t>& out) const {
  if (text.empty()) return;
  const std::string normalized = nfc_ ? to_nfc(text) : std::string();
  pre_tokenizer_.split(nfc_ ? normalized : text,
                       [&](std::string_view word) { bpe_.append_tokens(word, out); });
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, const Options& options) const {
  check_utf8(text);
  std::vector<int32_t> ids;
  if (const auto first = added_bos(); first && options.add_bos) ids.push_back(*first);
  size_t done = 0;
  for (size_t i = 0; i < text.size(); i = std::max(i + 1, done)) {
    if (const auto added = added_token_at(text.substr(i), options.parse_special)) {
      encode_plain(text.substr(done, i - done), ids);
      ids.push_back(*added);
      done = i + tokens_[*added].size();
    }
  }
  encode_plain(text.substr(done), ids);
  return ids;
}

// A file names one EOS, but a chat model may still write its base model's.
bool Tokenizer::ends_text(int32_t id) const {
  if (id == eos_ || id == eot_) return true;
  return id >= 0 && id < size() &&
         (tokens_[id] == "<|endoftext|>" || tokens_[id] == "<|end_of_text|>");
}

std::string Tokenizer::decode(int32_t id) const {
  if (id < 0 || id >= size() || types_[id] == kControlToken || types_[id] == kUnusedToken) {
    return {};
  }
  return types_[id] == kUserToken ? tokens_[id] : unspell_bytes(tokens_[id]);
}

}  // namespace tileq
