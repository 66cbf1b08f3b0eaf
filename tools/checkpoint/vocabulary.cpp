#include "tools/checkpoint/vocabulary.h"

#include <algorithm>

#include "base/placeholder.h"
#include "tools/checkpoint/piece_vocabulary.h"
#include "tools/checkpoint/tokenizer_json.h"
#include "tools/text/text.h"
#include "tools/tokenizer/tokenizer.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

const PreTokenizerKind& identify_pre_tokenizer(const Json& tokenizer) {
  const auto steps = steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers");
  if (!is_plain_bpe(tokenizer.at("model")) || steps.empty() ||
      type_of(*steps.back()) != "ByteLevel") {
    fail(
        "the tokenizer is not byte-level BPE, nor BPE with byte fallback, which are all that tileq "
        "has");
  }
  std::vector<std::string> patterns;
  for (const Json* step : steps) {
    const std::string type = type_of(*step);
    if (type == "ByteLevel" && !value_or(*step, "add_prefix_space", false)) {
      if (value_or(*step, "use_regex", true)) patterns.emplace_back(kByteLevelPattern);
    } else if (type == "Digits" && value_or(*step, "individual_digits", false)) {
      patterns.emplace_back(kDigitPattern);
    } else if (type == "Split" && member(*step, "behavior") == "Isolated") {
      patterns.push_back(value_or<std::string>(step->at("pattern"), "Regex", ""));
    } else {
      fail("the pre-tokenizer's ", type, " step is not supported with these settings");
    }
  }
  for (const PreTokenizerKind& kind : pre_tokenizer_kinds()) {
    if (kind.patterns == patterns) return kind;
  }
  fail("the pre-tokenizer is unknown; tileq has ", pre_tokenizer_names());
}

void import_splitting(const Json& tokenizer, Metadata& metadata) {
  const PreTokenizerKind& kind = identify_pre_tokenizer(tokenizer);
  metadata.set("tokenizer.ggml.model", Value::text("gpt2"));
  metadata.set("tokenizer.ggml.pre", Value::text(kind.names[0]));
  const auto normalizers = steps_of(member(tokenizer, "normalizer"), "normalizers");
  for (const Json* step : normalizers) {
    if (type_of(*step) != "NFC") {
      fail("the tokenizer's ", type_of(*step), " normalizer is not supported");
    }
  }
  if (normalizers.empty() == kind.nfc) metadata.set(kNfcKey, Value::flag(!kind.nfc));
  if (value_or(tokenizer.at("model"), "ignore_merges", false) != kind.ignore_merges) {
    metadata.set(kIgnoreMergesKey, Value::flag(!kind.ignore_merges));
  }
}

bool is_sentence_piece(const Json& tokenizer) {
  const Json& model = tokenizer.at("model");
  const auto steps = steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers");
  return is_plain_bpe(model) && value_or(model, "byte_fallback", false) &&
         (steps.empty() || type_of(*steps.back()) != "ByteLevel");
}

void import_byte_level(const Json& tokenizer, const Json& settings, TokenList& list,
                       Metadata& metadata) {
  import_splitting(tokenizer, metadata);
  if (value_or(settings, "add_prefix_space", false)) {
    fail("add_prefix_space, in tokenizer_config.json, is not supported");
  }
  for (const auto& entry : tokenizer.at("model").at("vocab").items()) {
    list.define(integer_of(entry.value()), entry.key(), kNormalToken);
  }
  metadata.set("tokenizer.ggml.merges", Value::array(merges_of(tokenizer.at("model"))));
}

// tokenizer.json has the last word, and added_tokens.json, the oldest of the three, only fills
// gaps.
void define_added_tokens(const Json& tokenizer, const Json& settings, const Json& old_list,
                         TokenList& list) {
  const auto is_free = [&](int64_t id) {
    return id >= 0 && id < std::ssize(list.types) && list.types[id] == kUnusedToken;
  };
  for (const Json& token : member(tokenizer, "added_tokens")) {
    list.define_added(required<int64_t>(token, "id"), token);
  }
  for (const auto& entry : member(settings, "added_tokens_decoder").items()) {
    const auto id = integer_of(parse_json(entry.key()));
    if (is_free(id) || tokenizer.is_null()) list.define_added(id, entry.value());
  }
  for (const auto& entry : old_list.items()) {
    const auto id = integer_of(entry.value());
    if (is_free(id)) list.define(id, entry.key(), kUserToken);
  }
}

// The token that the post-processor puts in front of a text, if any.
std::string leading_token(const Json& tokenizer) {
  for (const Json* step : steps_of(member(tokenizer, "post_processor"), "processors")) {
    if (type_of(*step) == "ByteLevel") continue;
    const Json& parts = member(*step, "single");
    if (type_of(*step) != "TemplateProcessing" || parts.empty() || parts.size() > 2 ||
        !parts.back().contains("Sequence")) {
      fail("the post-processor does more than put one token in front, which is not supported");
    }
    return value_or<std::string>(member(parts.front(), "SpecialToken"), "id", "");
  }
  return {};
}

void import_special_tokens(const Json& tokenizer, const Json& settings, const Json& config,
                           const std::vector<std::string>& tokens, Metadata& metadata) {
  const std::string leading = leading_token(tokenizer);
  for (const auto& [role, gguf_role] :
       {std::pair{"bos", "bos"}, {"eos", "eos"}, {"unk", "unknown"}, {"pad", "padding"}}) {
    const Json& named = member(settings, concat(role, "_token"));
    std::string text =
        named.is_string() ? named.get<std::string>() : value_or<std::string>(named, "content", "");
    if (std::string_view(role) == "bos" && !leading.empty()) text = leading;
    int64_t id =
        text.empty() ? std::ssize(tokens) : std::ranges::find(tokens, text) - tokens.begin();
    const Json& numbered = member(config, concat(role, "_token_id"));
    if (id == std::ssize(tokens) && !numbered.empty()) {
      id = integer_of(numbered.front());  // One id, or a list.
    }
    if (id >= 0 && id < std::ssize(tokens)) {
      metadata.set(concat("tokenizer.ggml.", gguf_role, "_token_id"), Value::u32(id));
    }
  }
  metadata.set(
      "tokenizer.ggml.add_bos_token",
      Value::flag(!leading.empty() || value_or(settings, "add_bos_token", tokenizer.is_null())));
}

// Not used here, but engines that chat need it. It is one text, or a list of named ones.
std::string chat_template(const Json& settings) {
  const Json& templates = member(settings, "chat_template");
  if (templates.is_string()) return templates.get<std::string>();
  for (const Json& named : templates) {
    if (member(named, "name") == "default") return required<std::string>(named, "template");
  }
  return {};
}

// With LF alone, as transformers reads it.
std::string read_template(const fs::path& path) {
  const std::string text = read_text(path);
  concerning(path.string(), [&] { refuse_placeholder(text); });
  return replace_all(text, "\r\n", "\n");
}

}  // namespace

void import_vocabulary(const fs::path& folder, const Json& config, ModelData& model) {
  const fs::path json_path = folder / "tokenizer.json";
  const fs::path pieces_path = folder / "tokenizer.model";
  const fs::path added_path = folder / "added_tokens.json";
  const fs::path settings_path = folder / "tokenizer_config.json";
  const fs::path template_path = folder / "chat_template.jinja";
  model.files.insert(model.files.end(),
                     {json_path, pieces_path, added_path, settings_path, template_path});
  const bool has_json = is_present(json_path);
  if (!has_json && !is_present(pieces_path)) {
    fail(folder.string(), ": it has neither tokenizer.json nor tokenizer.model");
  }
  const Json tokenizer = has_json ? read_json(json_path) : Json();
  const Json settings = is_present(settings_path) ? read_json(settings_path) : Json::object();
  const Json old_list = !has_json && is_present(added_path) ? read_json(added_path) : Json();
  // Beside a byte-level tokenizer.json, a tokenizer.model is of another format.
  const bool has_pieces =
      !has_json || concerning_json(json_path, [&] { return is_sentence_piece(tokenizer); });
  std::optional<PieceModel> pieces;
  if (has_pieces && is_present(pieces_path)) pieces = read_piece_model(pieces_path);

  concerning_json(has_json ? json_path : folder, [&] {
    TokenList list(model.tensor("token_embd.weight").rows());
    if (has_pieces) {
      import_pieces(tokenizer, pieces, settings, list, model.metadata);
    } else {
      import_byte_level(tokenizer, settings, list, model.metadata);
    }
    define_added_tokens(tokenizer, settings, old_list, list);
    if (!list.left_out.empty()) {
      model.warnings.push_back(
          concat("added tokens without an embedding are left out: ", list.left_out.size(),
                 ", such as '", *list.left_out.begin(), "'"));
    }
    list.write(model.metadata);
    import_special_tokens(tokenizer, settings, config, list.tokens, model.metadata);
  });
  const std::string chat =
      is_present(template_path)
          ? read_template(template_path)
          : concerning_json(settings_path, [&] { return chat_template(settings); });
  if (!chat.empty()) model.metadata.set("tokenizer.chat_template", Value::text(chat));
}

}  // namespace tileq
