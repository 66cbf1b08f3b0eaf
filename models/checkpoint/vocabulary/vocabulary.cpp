#include "models/checkpoint/vocabulary/vocabulary.h"

#include "models/checkpoint/vocabulary/byte_vocabulary.h"
#include "models/checkpoint/vocabulary/chat_templates.h"
#include "models/checkpoint/vocabulary/piece_vocabulary.h"
#include "models/checkpoint/vocabulary/special_tokens.h"
#include "models/checkpoint/vocabulary/tiktoken_model.h"
#include "models/tokenizer/tokenizer.h"

namespace tileq {
namespace {

// tokenizer.json has the last word on which token an id is, and tokenizer_config.json on its flags.
// added_tokens.json, the oldest of the three, only fills gaps.
void define_added_tokens(const TokenizerFiles& files, TokenList& list) {
  const auto is_free = [&](int64_t id) {
    return id >= list.size() || (id >= 0 && list.type(id) == kUnusedToken);
  };
  const bool has_own_list = files.tokenizer.contains("added_tokens");
  for (const Json& token : member(files.tokenizer, "added_tokens")) {
    list.define_added(required<int64_t>(token, "id"), token);
  }
  for (const auto& entry : member(files.settings, "added_tokens_decoder").items()) {
    const auto id = integer_of(parse_json(entry.key()));
    if (!has_own_list || is_free(id) ||
        list.find(required<std::string>(entry.value(), "content"))) {
      list.define_added(id, entry.value());
    }
  }
  const std::set<std::string> special = named_token_texts(files);
  for (const auto& entry : files.old_added.items()) {
    if (const auto id = integer_of(entry.value()); is_free(id) && !list.find(entry.key())) {
      list.define_added(id, {{"content", entry.key()}, {"special", special.contains(entry.key())}});
    }
  }
  define_named_tokens(files, list);
  define_reserved_tokens(files, list);
  for (const std::string& token : files.family.shown) {
    if (const auto id = list.find(token); id && list.type(*id) == kControlToken) {
      list.retype(*id, kUserToken);
    }
  }
}

}  // namespace

void import_vocabulary(const std::filesystem::path& folder, const Json& config,
                       const TokenizerClass& usual_class, std::span<const int64_t> stop_ids,
                       Need need, ModelData& model) {
  const TokenizerFiles files = read_tokenizer_files(folder, config, usual_class, model.files);
  concerning_json(files.source, [&] {
    if (value_or(member(files.tokenizer, "model"), "dropout", 0.0) > 0) {
      fail("'dropout' makes its ids random, which is not supported");
    }
    TokenList list(model.tensor("token_embd.weight").rows());
    (files.is_byte_level ? import_byte_level : import_pieces)(files, list, model.metadata);
    define_added_tokens(files, list);
    spell_runs_of_spaces(files, list);
    if (files.source.filename() == "vocab.json") check_merges_file(files, list, model.warnings);
    if (!list.left_out().empty()) {
      model.warnings.push_back(
          concat("added tokens without an embedding are left out: ", list.left_out().size(),
                 ", such as '", *list.left_out().begin(), "'"));
    }
    list.write(model.metadata);
    import_special_tokens(files, config, stop_ids, list, model);
  });
  if (member(files.settings, "split_special_tokens") == true) {
    model.metadata.set(kSplitSpecialKey, Value::flag(true));
  }
  if (const Json& cleans = member(files.settings, "clean_up_tokenization_spaces");
      cleans.is_boolean()) {
    model.metadata.set("tokenizer.ggml.clean_spaces", Value::flag(cleans.get<bool>()));
  }
  if (need != Need::kWholeFile) return;
  warn_of_appended_eos(files, model);
  import_chat_templates(folder, files.settings, model);
}

}  // namespace tileq
