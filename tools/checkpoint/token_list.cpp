#include "tools/checkpoint/token_list.h"

#include "tools/tokenizer/tokenizer.h"

namespace tileq {

TokenList::TokenList(int64_t rows) {
  if (rows > kMaxVocabulary) {
    fail("a vocabulary of ", rows, " is above the limit of ", kMaxVocabulary);
  }
  for (int64_t id = 0; id < rows; ++id) tokens.push_back("[PAD" + std::to_string(id) + "]");
  types.assign(rows, kUnusedToken);
}

void TokenList::define(int64_t id, const std::string& text, TokenType type) {
  if (id < 0 || id >= std::ssize(tokens)) {
    fail("the token '", text, "' has the id ", id, ", but the model has only ", tokens.size(),
         " embeddings");
  }
  // The unknown token is listed among the added ones too.
  if (types[id] == kUnknownToken && tokens[id] == text) return;
  tokens[id] = text;
  types[id] = type;
}

void TokenList::define_added(int64_t id, const Json& token) {
  const auto text = required<std::string>(token, "content");
  if (id >= std::ssize(tokens)) {
    left_out.insert(text);
    return;
  }
  for (const char* rule : {"lstrip", "single_word"}) {
    if (value_or(token, rule, false)) {
      fail("the added token '", text, "' has ", rule, " set, which is not supported");
    }
  }
  define(id, text, value_or(token, "special", false) ? kControlToken : kUserToken);
  if (value_or(token, "rstrip", false)) rstrip.insert(static_cast<int32_t>(id));
}

void TokenList::write(Metadata& metadata) const {
  metadata.set("tokenizer.ggml.tokens", Value::array(tokens));
  metadata.set("tokenizer.ggml.token_type", Value::array(types));
  // Without the key, a phi3 would be given Phi-3's own.
  if (!rstrip.empty() || metadata.text("general.architecture") == "phi3") {
    metadata.set(kRstripKey, Value::array(std::vector<int32_t>(rstrip.begin(), rstrip.end())));
  }
}

}  // namespace tileq
