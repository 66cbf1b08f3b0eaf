#include "tools/tokenizer/tokenizer.h"

#include <algorithm>
#include <map>

#include "tools/text/text.h"

namespace tileq {
namespace {

constexpr size_t kMaxAddedTokenBytes = 1024;

const PreTokenizerKind& pre_tokenizer_of(const Metadata& metadata) {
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

std::vector<int64_t> read_types(const Metadata& metadata, size_t count) {
  std::vector<int64_t> types(count, kNormalToken);
  if (metadata.find("tokenizer.ggml.token_type") != nullptr) {
    types = metadata.integers("tokenizer.ggml.token_type", kMaxVocabulary);
  }
  if (types.size() != count) {
    fail("the tokenizer has ", count, " tokens, but ", types.size(), " token types");
  }
  return types;
}

}  // namespace

Tokenizer::Kind Tokenizer::read_kind(const Metadata& metadata) const {
  const std::string model = metadata.text("tokenizer.ggml.model");
  if (model == "gpt2") {
    const PreTokenizerKind& kind = pre_tokenizer_of(metadata);
    return ByteLevel{PreTokenizer(kind),
                     Bpe(tokens_, metadata.texts("tokenizer.ggml.merges", kMaxVocabulary),
                         metadata.flag(kIgnoreMergesKey, kind.ignore_merges)),
                     metadata.flag(kNfcKey, kind.nfc), kind.add_bos};
  }
  if (model != "llama") {
    fail("the tokenizer is of the kind '", model,
         "', but tileq has only byte-level BPE ('gpt2') and SentencePiece BPE ('llama')");
  }
  if (metadata.flag("tokenizer.ggml.remove_extra_whitespaces", false)) {
    fail("tokenizer.ggml.remove_extra_whitespaces is not supported");
  }
  const std::map<std::string, PrefixAfter> rules = {{"added", PrefixAfter::kAdded},
                                                    {"control", PrefixAfter::kControl},
                                                    {"none", PrefixAfter::kNone}};
  const std::string rule = metadata.text(kPrefixAfterKey, "added");
  if (!rules.contains(rule)) {
    fail("key ", kPrefixAfterKey, ": it is '", rule, "', but must be added, control or none");
  }
  return Pieces{
      SentencePiece(tokens_, types_, metadata.reals("tokenizer.ggml.scores", kMaxVocabulary)),
      metadata.flag("tokenizer.ggml.add_space_prefix", true), rules.at(rule)};
}

Tokenizer::Tokenizer(const Metadata& metadata)
    : tokens_(metadata.texts("tokenizer.ggml.tokens", kMaxVocabulary)),
      types_(read_types(metadata, tokens_.size())),
      kind_(read_kind(metadata)),
      add_bos_(metadata.flag(
          "tokenizer.ggml.add_bos_token",
          std::holds_alternative<Pieces>(kind_) || std::get<ByteLevel>(kind_).add_bos)) {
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
    if (!is_added(id)) continue;
    concerning(concat("token ", id), [&] {
      if (tokens_[id].size() > kMaxAddedTokenBytes) {
        fail("it has ", tokens_[id].size(), " bytes, above the limit of ", kMaxAddedTokenBytes);
      }
      check_utf8(tokens_[id]);
    });
    added_.add(tokens_[id], id);
  }
  read_rstrip(metadata);
}

void Tokenizer::read_rstrip(const Metadata& metadata) {
  if (metadata.find(kRstripKey) != nullptr) {
    const auto ids = metadata.integers(kRstripKey, kMaxVocabulary);
    rstrip_.insert(ids.begin(), ids.end());
  } else if (std::holds_alternative<Pieces>(kind_) &&
             metadata.text("general.architecture", "") == "phi3") {
    // Other converters drop the setting, so these are Phi-3's own.
    for (int32_t id = 0; id < size(); ++id) {
      const std::string& text = tokens_[id];
      if (is_added(id) && text != "<unk>" && text != "<s>" && text != "<|endoftext|>")
        rstrip_.insert(id);
    }
  }
}

bool Tokenizer::is_control(int32_t id) const {
  return types_[id] == kControlToken || types_[id] == kUnknownToken;
}

bool Tokenizer::is_added(int32_t id) const {
  return (is_control(id) || types_[id] == kUserToken) && !tokens_[id].empty();
}

// SentencePiece itself looks for its user-defined pieces only after it has marked the spaces.
bool Tokenizer::lies_within_text(int32_t id) const {
  const auto* pieces = std::get_if<Pieces>(&kind_);
  return pieces != nullptr && pieces->prefix_after == PrefixAfter::kControl &&
         types_[id] == kUserToken && !rstrip_.contains(id);
}

// Appends the wanted added tokens, and hands on the text between them, where there is any.
void Tokenizer::split_at_added(std::string_view text, const Filter& wanted, const OnPlain& on_plain,
                               std::vector<int32_t>& out) const {
  size_t done = 0;
  for (size_t i = 0; i < text.size(); i = std::max(i + 1, done)) {
    if (const auto added = added_.longest(text.substr(i), wanted)) {
      if (i > done) on_plain(text.substr(done, i - done), done == 0);
      out.push_back(*added);
      done = i + tokens_[*added].size();
      if (rstrip_.contains(*added)) done += leading_space(text.substr(done));
    }
  }
  if (done < text.size()) on_plain(text.substr(done), done == 0);
}

void Tokenizer::encode_plain(std::string_view text, bool is_first,
                             std::vector<int32_t>& out) const {
  if (const auto* bytes = std::get_if<ByteLevel>(&kind_)) {
    const std::string normalized = bytes->nfc ? to_nfc(text) : std::string();
    return bytes->pre_tokenizer.split(bytes->nfc ? normalized : text, [&](std::string_view word) {
      bytes->bpe.append_tokens(word, out);
    });
  }
  const auto& pieces = std::get<Pieces>(kind_);
  std::string marked = replace_all(text, " ", kSpaceMark);
  if (pieces.space_prefix && (is_first || pieces.prefix_after != PrefixAfter::kNone)) {
    marked.insert(0, kSpaceMark);
  }
  split_at_added(
      marked, [&](int32_t id) { return lies_within_text(id); },
      [&](std::string_view part, bool /*is_first*/) { pieces.model.append_tokens(part, out); },
      out);
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, const Options& options) const {
  check_utf8(text);
  std::vector<int32_t> ids;
  if (const auto first = added_bos(); first && options.add_bos) ids.push_back(*first);
  split_at_added(
      text,
      [&](int32_t id) { return is_control(id) ? options.parse_special : !lies_within_text(id); },
      [&](std::string_view plain, bool is_first) { encode_plain(plain, is_first, ids); }, ids);
  return ids;
}

// A file names one EOS, but a chat model may still write its base model's, or Phi-3's end of turn.
bool Tokenizer::ends_text(int32_t id) const {
  if (id == eos_ || id == eot_) return true;
  return id >= 0 && id < size() &&
         (tokens_[id] == "<|endoftext|>" || tokens_[id] == "<|end_of_text|>" ||
          tokens_[id] == "<|end|>");
}

std::string Tokenizer::decode(int32_t id, bool starts_text) const {
  if (id < 0 || id >= size() || is_control(id) || types_[id] == kUnusedToken) return {};
  std::string_view token = tokens_[id];
  const auto* pieces = std::get_if<Pieces>(&kind_);
  if (pieces == nullptr) return types_[id] == kUserToken ? tokens_[id] : unspell_bytes(token);
  if (const auto byte = byte_of_piece(token)) return {static_cast<char>(*byte)};
  if (starts_text && pieces->space_prefix && token.starts_with(kSpaceMark)) {
    token.remove_prefix(std::string_view(kSpaceMark).size());
  }
  return replace_all(token, kSpaceMark, " ");
}

}  // namespace tileq
