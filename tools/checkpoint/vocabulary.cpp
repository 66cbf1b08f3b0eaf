#include "tools/checkpoint/vocabulary.h"

#include <algorithm>

#include "tools/text/text.h"
#include "tools/tokenizer/tokenizer.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

std::string type_of(const Json& step) { return value_or<std::string>(step, "type", ""); }

// Normalizers, pre-tokenizers and post-processors are each nothing, one step or a Sequence.
std::vector<const Json*> steps_of(const Json& stage, const std::string& list_key) {
  if (stage.is_null()) return {};
  if (type_of(stage) != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& step : stage.at(list_key)) steps.push_back(&step);
  return steps;
}

const PreTokenizerKind& identify_pre_tokenizer(const Json& tokenizer) {
  const auto steps = steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers");
  const Json& model = tokenizer.at("model");
  if (value_or<std::string>(model, "type", "BPE") != "BPE" || steps.empty() ||
      type_of(*steps.back()) != "ByteLevel" ||
      !value_or<std::string>(model, "continuing_subword_prefix", "").empty() ||
      !value_or<std::string>(model, "end_of_word_suffix", "").empty()) {
    fail("the tokenizer is not byte-level BPE, the only kind that tileq has");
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

// Embeddings are often padded beyond the vocabulary, and GGUF needs a token for each of their rows.
std::vector<std::string> import_tokens(const Json& tokenizer, const Json& settings, int64_t rows,
                                       Metadata& metadata) {
  if (rows > kMaxVocabulary) {
    fail("a vocabulary of ", rows, " is above the limit of ", kMaxVocabulary);
  }
  std::vector<std::string> tokens;
  for (int64_t id = 0; id < rows; ++id) tokens.push_back("[PAD" + std::to_string(id) + "]");
  std::vector<int32_t> types(rows, kUnusedToken);
  const auto define = [&](int64_t id, const std::string& text, TokenType type) {
    if (id < 0 || id >= rows) {
      fail("the token '", text, "' has the id ", id, ", but the model has only ", rows,
           " embeddings");
    }
    tokens[id] = text;
    types[id] = type;
  };
  const auto define_added = [&](int64_t id, const Json& token) {
    const auto text = required<std::string>(token, "content");
    for (const char* rule : {"lstrip", "rstrip", "single_word"}) {
      if (value_or(token, rule, false)) {
        fail("the added token '", text, "' has ", rule, " set, which is not supported");
      }
    }
    define(id, text, value_or(token, "special", false) ? kControlToken : kUserToken);
  };
  for (const auto& entry : tokenizer.at("model").at("vocab").items()) {
    define(entry.value().get<int64_t>(), entry.key(), kNormalToken);
  }
  for (const Json& token : member(tokenizer, "added_tokens")) {
    define_added(required<int64_t>(token, "id"), token);
  }
  for (const auto& entry : member(settings, "added_tokens_decoder").items()) {
    const auto id = Json::parse(entry.key()).get<int64_t>();
    if (id >= 0 && id < rows && types[id] == kUnusedToken) define_added(id, entry.value());
  }

  std::vector<std::string> merges;
  for (const Json& merge : tokenizer.at("model").at("merges")) {
    merges.push_back(merge.is_string()
                         ? merge.get<std::string>()
                         : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>());
  }
  metadata.set("tokenizer.ggml.tokens", Value::array(tokens));
  metadata.set("tokenizer.ggml.token_type", Value::array(types));
  metadata.set("tokenizer.ggml.merges", Value::array(merges));
  return tokens;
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
      id = numbered.front().get<int64_t>();  // One id, or a list.
    }
    if (id >= 0 && id < std::ssize(tokens)) {
      metadata.set(concat("tokenizer.ggml.", gguf_role, "_token_id"), Value::u32(id));
    }
  }
  metadata.set("tokenizer.ggml.add_bos_token",
               Value::flag(!leading.empty() || value_or(settings, "add_bos_token", false)));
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

}  // namespace

void import_vocabulary(const fs::path& folder, const Json& config, ModelData& model) {
  const fs::path path = folder / "tokenizer.json";
  const fs::path settings_path = folder / "tokenizer_config.json";
  const fs::path template_path = folder / "chat_template.jinja";
  model.files.insert(model.files.end(), {path, settings_path, template_path});
  const Json tokenizer = read_json(path);
  const Json settings = fs::exists(settings_path) ? read_json(settings_path) : Json::object();
  const int64_t rows = model.tensor("token_embd.weight").rows();
  concerning_json(path, [&] {
    import_splitting(tokenizer, model.metadata);
    if (value_or(settings, "add_prefix_space", false)) {
      fail("add_prefix_space, in tokenizer_config.json, is not supported");
    }
    import_special_tokens(tokenizer, settings, config,
                          import_tokens(tokenizer, settings, rows, model.metadata), model.metadata);
  });
  const std::string chat =
      fs::exists(template_path)
          ? read_text(template_path)
          : concerning_json(settings_path, [&] { return chat_template(settings); });
  if (!chat.empty()) model.metadata.set("tokenizer.chat_template", Value::text(chat));
}

}  // namespace tileq
