#include "models/checkpoint/vocabulary/token_list.h"

#include "models/checkpoint/vocabulary/tokenizer_json.h"
#include "models/conventions.h"
#include "models/text/text.h"
#include "models/tokenizer/tokenizer.h"

namespace tileq {

TokenList::TokenList(int64_t rows) {
  if (rows > kMaxVocabulary) {
    fail("a vocabulary of ", rows, " is above the limit of ", kMaxVocabulary);
  }
  for (int64_t id = 0; id < rows; ++id) tokens_.push_back("[PAD" + std::to_string(id) + "]");
  types_.assign(rows, kUnusedToken);
}

std::optional<int64_t> TokenList::find(const std::string& text) const {
  const auto found = ids_.find(text);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

void TokenList::set(int64_t id, const std::string& text, TokenType type) {
  if (id < 0 || id >= size()) {
    fail("the token '", text, "' has the id ", id, ", but the model has only ", size(),
         " embeddings");
  }
  concerning("token " + std::to_string(id), [&] { check_utf8(text); });
  if (types_[id] != kUnusedToken) ids_.erase(tokens_[id]);
  ids_[text] = id;
  tokens_[id] = text;
  types_[id] = type;
  next_id_ = std::max(next_id_, id + 1);
}

void TokenList::define(int64_t id, const std::string& text, TokenType type) {
  if (const auto other = find(text))
    fail("the token '", text, "' has the ids ", *other, " and ", id);
  if (id >= 0 && id < size() && types_[id] != kUnusedToken) {
    fail("the tokens '", tokens_[id], "' and '", text, "' both have the id ", id);
  }
  set(id, text, type);
}

void TokenList::define_vocabulary(const Json& tokenizer,
                                  const std::function<TokenType(const std::string&)>& type_for) {
  const Json& vocabulary = tokenizer.at("model").at("vocab");
  if (!vocabulary.is_object()) fail("'vocab' does not map tokens to ids");
  const auto added = added_ids(tokenizer);
  for (const auto& entry : vocabulary.items()) {
    const int64_t id = integer_of(entry.value());
    if (id < size() || !added.contains(id)) define(id, entry.key(), type_for(entry.key()));
  }
}

void TokenList::define_added(int64_t id, const Json& token) {
  const auto text = required<std::string>(token, "content");
  if (text.empty()) return;
  id = find(text).value_or(id);
  if (id >= size()) {
    left_out_.insert(text);
    return;
  }
  const bool is_special = value_or(token, "special", false);
  // The unknown token is listed among the added ones too.
  if (find(text) != id || types_[id] != kUnknownToken) {
    set(id, text, is_special ? kControlToken : kUserToken);
  }
  for (const auto& [key, holds] : {std::pair{kLstripKey, value_or(token, "lstrip", false)},
                                   {kRstripKey, value_or(token, "rstrip", false)},
                                   {kSingleWordKey, value_or(token, "single_word", false)},
                                   {kNormalizedKey, value_or(token, "normalized", !is_special)}}) {
    flagged_[key].erase(static_cast<int32_t>(id));
    if (holds) flagged_[key].insert(static_cast<int32_t>(id));
  }
}

void TokenList::write(Metadata& metadata) const {
  metadata.set("tokenizer.ggml.tokens", Value::array(tokens_));
  metadata.set("tokenizer.ggml.token_type", Value::array(types_));
  // Without the key, the architecture's usual tokens would strip.
  if (conventions_of(metadata).implied_rstrip() != nullptr) {
    metadata.set(kRstripKey, Value::array(std::vector<int32_t>()));
  }
  const bool has_scores = metadata.text("tokenizer.ggml.model") == kPiecesKind;
  for (const auto& [key, ids] : flagged_) {
    if (ids.empty() || (key == kNormalizedKey && has_scores)) continue;
    metadata.set(key, Value::array(std::vector<int32_t>(ids.begin(), ids.end())));
  }
}

}  // namespace tileq
