#include "models/tokenizer/tokenizer.h"

#include <algorithm>
#include <map>

#include "models/conventions.h"
#include "models/text/text.h"
#include "models/tokenizer/token_families.h"
#include "models/tokenizer/unicode_versions.h"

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
  if (const PreTokenizerKind* kind = find_pre_tokenizer(name)) return *kind;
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

std::set<int64_t> id_set(const Metadata& metadata, const char* key) {
  if (metadata.find(key) == nullptr) return {};
  const auto ids = metadata.integers(key, kMaxVocabulary);
  return {ids.begin(), ids.end()};
}

std::optional<int32_t> special_id(const Metadata& metadata, std::string_view role, int64_t count) {
  const std::string key = concat("tokenizer.ggml.", role, "_token_id");
  if (metadata.find(key) == nullptr) return {};
  return metadata.integer(key, 0, count - 1);
}

std::vector<std::string> merges_in(const Metadata& metadata) {
  return metadata.texts("tokenizer.ggml.merges", kMaxVocabulary);
}

}  // namespace

bool is_usual_ending(std::string_view token) {
  constexpr std::string_view kEndings[] = {
      "<|endoftext|>", "<|end_of_text|>",
      "<|end|>",       "<|im_end|>",
      "<|eot_id|>",    "<|eom_id|>",
      "<end_of_turn>", "<\uFF5Cend\u2581of\u2581sentence\uFF5C>"};
  return std::ranges::count(kEndings, token) > 0;
}

bool lacks_merge_order(const Metadata& metadata) {
  try {
    if (metadata.text("tokenizer.ggml.model", "") != kPiecesKind) return false;
    const auto scores = metadata.reals("tokenizer.ggml.scores", kMaxVocabulary);
    return std::ranges::adjacent_find(scores, std::not_equal_to()) == scores.end();
  } catch (const Error&) {
    return false;  // The tokenizer names the fault, if it is ever needed.
  }
}

Tokenizer::Kind Tokenizer::read_kind(const Metadata& metadata) const {
  const std::string model = metadata.text("tokenizer.ggml.model");
  if (model == kByteLevelKind) {
    const PreTokenizerKind& kind = pre_tokenizer_of(metadata);
    const bool ignore_merges = metadata.flag(kIgnoreMergesKey, kind.ignore_merges);
    return ByteLevel{
        PreTokenizer(kind),
        kind.by_rank
            ? Bpe(tokens_, types_, ignore_merges)
            : Bpe(tokens_, merges_in(metadata), ignore_merges,
                  static_cast<int32_t>(metadata.integer(kUnknownByteKey, -1, size() - 1, -1))),
        metadata.flag(kNfcKey, metadata.flag("tokenizer.ggml.normalizer.nfc", kind.nfc)),
        metadata.flag(kBytePrefixKey, false), kind.add_bos};
  }
  if (model == kMergedPiecesKind) {
    return Pieces{SentencePiece(tokens_, merges_in(metadata)),
                  metadata.flag("tokenizer.ggml.add_space_prefix", false), PrefixAfter::kAdded,
                  true};
  }
  if (model != kPiecesKind) {
    fail("the tokenizer is of the kind '", model,
         "', but tileq has only byte-level BPE ('gpt2') and SentencePiece BPE ('llama' and "
         "'gemma4')");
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
      metadata.flag("tokenizer.ggml.add_space_prefix", true), rules.at(rule), false};
}

Tokenizer::Tokenizer(const Metadata& metadata)
    : tokens_(metadata.texts("tokenizer.ggml.tokens", kMaxVocabulary)),
      types_(read_types(metadata, tokens_.size())),
      kind_(read_kind(metadata)) {
  read_special_tokens(metadata);
  read_endings(metadata);
  read_added_tokens(metadata);
}

void Tokenizer::read_special_tokens(const Metadata& metadata) {
  const auto* bytes = std::get_if<ByteLevel>(&kind_);
  bos_ = special_id(metadata, "bos", size());
  add_bos_ = metadata.flag("tokenizer.ggml.add_bos_token", bytes == nullptr || bytes->add_bos);
  // Gemma 4 needs BOS, but some of its files leave that to the chat template.
  if (bos_ && metadata.text("tokenizer.ggml.model") == kMergedPiecesKind) add_bos_ = true;
  if (add_bos_ && !bos_) {
    fail("the tokenizer adds a BOS token, but tokenizer.ggml.bos_token_id is missing");
  }
  if (metadata.flag("tokenizer.ggml.add_eos_token", false))
    added_eos_ = special_id(metadata, "eos", size());
  parses_special_ = !metadata.flag(kSplitSpecialKey, false);
}

void Tokenizer::read_endings(const Metadata& metadata) {
  stop_ids_ = id_set(metadata, kStopIdsKey);
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const auto id = special_id(metadata, role, size())) stop_ids_.insert(*id);
  }
  std::set<std::string_view> added;
  for (int32_t id = 0; id < size(); ++id) {
    if (is_added(id)) added.insert(tokens_[id]);
  }
  const TokenFamily& family =
      token_family([&](const std::string& token) { return added.contains(token); });
  for (int32_t id = 0; id < size(); ++id) {
    const std::string& token = tokens_[id];
    if (std::ranges::count(family.endings, token) > 0 ||
        (is_usual_ending(token) && token != family.false_ending)) {
      stop_ids_.insert(id);
    }
  }
}

void Tokenizer::read_added_tokens(const Metadata& metadata) {
  const auto lstrip = id_set(metadata, kLstripKey);
  const auto rstrip = rstrip_ids(metadata);
  const auto single_word = id_set(metadata, kSingleWordKey);
  const auto normalized = id_set(metadata, kNormalizedKey);
  const auto* pieces = std::get_if<Pieces>(&kind_);
  if (pieces != nullptr && pieces->has_merges) pieces = nullptr;  // Hugging Face's rules hold.
  for (int32_t id = 0; id < size(); ++id) {
    if (!is_added(id)) continue;
    const std::string& text = tokens_[id];
    concerning(concat("token ", id), [&] {
      if (text.size() > kMaxAddedTokenBytes) {
        fail("it has ", text.size(), " bytes, above the limit of ", kMaxAddedTokenBytes);
      }
      check_utf8(text);
    });
    const AddedTokens::Rules rules{lstrip.contains(id), rstrip.contains(id),
                                   single_word.contains(id)};
    const bool is_user_piece =
        pieces != nullptr && types_[id] == kUserToken && !rules.lstrip && !rules.rstrip;
    // A run of spaces stands for marks in the text too.
    if (pieces == nullptr ? normalized.contains(id)
                          : is_user_piece && !pieces->space_prefix && is_run_of_spaces(text)) {
      in_normalized_text_.add(normalize(text, false), id, rules);
    } else if (is_user_piece && pieces->prefix_after == PrefixAfter::kControl) {
      // SentencePiece itself looks for its user-defined pieces only after it has marked the spaces.
      in_normalized_text_.add(text, id, rules);
    } else {
      in_raw_text_.add(text, id, rules);
    }
  }
}

std::set<int64_t> Tokenizer::rstrip_ids(const Metadata& metadata) const {
  const TokenTest strips = conventions_of(metadata).implied_rstrip();
  if (metadata.find(kRstripKey) != nullptr || strips == nullptr ||
      !std::holds_alternative<Pieces>(kind_)) {
    return id_set(metadata, kRstripKey);
  }
  std::set<int64_t> ids;
  for (int32_t id = 0; id < size(); ++id) {
    if (is_added(id) && strips(tokens_[id])) ids.insert(id);
  }
  return ids;
}

bool Tokenizer::is_control(int32_t id) const {
  return types_[id] == kControlToken || types_[id] == kUnknownToken;
}

bool Tokenizer::is_added(int32_t id) const {
  return (is_control(id) || types_[id] == kUserToken) && !tokens_[id].empty();
}

std::string Tokenizer::normalize(std::string_view text, bool is_first) const {
  if (const auto* bytes = std::get_if<ByteLevel>(&kind_)) {
    return bytes->nfc ? to_older_nfc(text) : std::string(text);
  }
  const auto& pieces = std::get<Pieces>(kind_);
  std::string marked = replace_all(text, " ", kSpaceMark);
  if (pieces.space_prefix && (is_first || pieces.prefix_after != PrefixAfter::kNone)) {
    marked.insert(0, kSpaceMark);
  }
  return marked;
}

void Tokenizer::encode_normalized(std::string_view text, std::vector<int32_t>& out) const {
  const auto* bytes = std::get_if<ByteLevel>(&kind_);
  if (bytes == nullptr) return std::get<Pieces>(kind_).model.append_tokens(text, out);
  if (bytes->space_prefix && !text.starts_with(' ')) {
    return encode_normalized(std::string(" ").append(text), out);
  }
  bytes->pre_tokenizer.split(text,
                             [&](std::string_view word) { bytes->bpe.append_tokens(word, out); });
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, const Options& options) const {
  check_utf8(text);
  std::vector<int32_t> ids;
  if (const auto first = added_bos(); first && options.add_bos) ids.push_back(*first);
  const auto wanted = [&](int32_t id) {
    return !is_control(id) || (options.parse_special && parses_special_);
  };
  const auto encode_plain = [&](std::string_view plain, bool is_first) {
    in_normalized_text_.split(
        normalize(plain, is_first), wanted,
        [&](std::string_view part, bool /*is_first*/) { encode_normalized(part, ids); }, ids);
  };
  in_raw_text_.split(text, wanted, encode_plain, ids);
  if (added_eos_ && options.add_eos) ids.push_back(*added_eos_);
  return ids;
}

bool Tokenizer::ends_text(int32_t id) const { return stop_ids_.contains(id); }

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
