#include "models/checkpoint/vocabulary/chat_templates.h"

#include <algorithm>
#include <set>

#include "base/letters.h"
#include "base/placeholder.h"
#include "models/text/text.h"
#include "models/tokenizer/token_type.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;
using Templates = ChatTexts;

constexpr std::string_view kNamedPrefix = "tokenizer.chat_template.";
// For a variable that GGUF's token ids would give another value. If it is empty, there is none.
constexpr std::string_view kTokenPrefix = "tileq.chat_template.";

// Each variable, with its role in GGUF's keys.
constexpr std::pair<const char*, const char*> kTokenRoles[] = {
    {"bos_token", "bos"},       {"eos_token", "eos"},     {"unk_token", "unknown"},
    {"sep_token", "seperator"}, {"pad_token", "padding"}, {"mask_token", "mask"}};

// The key holds one text, a list of named ones, or an object of them.
Templates templates_in(const Json& json) {
  const Json& given = member(json, "chat_template");
  if (given.is_string()) return {{"default", given.get<std::string>()}};
  if (!given.is_array()) return value_or<Templates>(json, "chat_template", {});
  Templates templates;
  for (const Json& named : given) {
    templates[required<std::string>(named, "name")] = required<std::string>(named, "template");
  }
  return templates;
}

// With LF alone, as transformers reads it.
std::string read_template(const fs::path& path) {
  const std::string text = read_text(path);
  concerning(path.string(), [&] { refuse_placeholder(text); });
  return replace_all(text, "\r\n", "\n");
}

// Part of a key, so all but ASCII letters and digits become underscores.
std::string key_name(std::string_view name) {
  std::string result;
  for (; !name.empty(); name.remove_prefix(first_character(name).bytes)) {
    const char lower = to_lower(name.substr(0, 1))[0];
    result += (lower >= 'a' && lower <= 'z') || (lower >= '0' && lower <= '9') ? name[0] : '_';
  }
  return result;
}

// Files of their own replace what the JSON files say.
Templates read_templates(const fs::path& folder, const Json& settings,
                         std::vector<fs::path>& paths) {
  const fs::path own_path = paths.emplace_back(folder / "chat_template.jinja");
  const fs::path json_path = paths.emplace_back(folder / "chat_template.json");
  Templates templates;
  if (is_present(own_path)) {
    templates["default"] = read_template(own_path);
  } else if (const Json json = read_json_if_present(json_path); json.contains("chat_template")) {
    templates = concerning(json_path.string(), [&] { return templates_in(json); });
  } else {
    templates = concerning((folder / "tokenizer_config.json").string(),
                           [&] { return templates_in(settings); });
  }
  if (const fs::path more = folder / "additional_chat_templates"; fs::is_directory(more)) {
    for (const fs::path& path :
         std::set<fs::path>(fs::directory_iterator(more), fs::directory_iterator())) {
      if (path.extension() != ".jinja" || path.filename().string().starts_with('.')) continue;
      templates[path.stem()] = read_template(paths.emplace_back(path));
    }
  }
  return templates;
}

ChatTexts texts_under(const Metadata& keys, std::string_view prefix) {
  ChatTexts texts;
  for (const auto& entry : keys.entries()) {
    if (entry.first.starts_with(prefix))
      texts[entry.first.substr(prefix.size())] = keys.text(entry.first);
  }
  return texts;
}

// As transformers gives them to a template. The usual ones that it lacks are empty.
ChatTexts tokens_in(const Json& settings) {
  ChatTexts tokens;
  for (const auto& role : kTokenRoles) tokens[role.first] = "";
  for (const Json* group : {&settings, &member(settings, "extra_special_tokens"),
                            &member(settings, "model_specific_special_tokens")}) {
    for (const auto& entry : group->items()) {
      const Json& text =
          entry.value().is_object() ? member(entry.value(), "content") : entry.value();
      if (entry.key().ends_with("_token") && entry.key() == key_name(entry.key()) &&
          text.is_string())
        tokens[entry.key()] = text.get<std::string>();
    }
  }
  return tokens;
}

// An id may come from config.json, where transformers has no such token; and most roles have no id.
void keep_used_tokens(const Templates& templates, const Json& settings, Metadata& keys) {
  constexpr size_t kMostTokens = 256;
  const ChatTexts tokens = tokens_in(settings);
  if (templates.empty() || tokens.size() > kMostTokens) return;
  ChatTexts implied = chat_tokens_of(keys);
  for (const auto& token : tokens) {
    const auto uses_it = [&](const auto& each) {
      return each.second.find(token.first) != std::string::npos;
    };
    if (implied[token.first] != token.second && std::ranges::any_of(templates, uses_it))
      keys.set(concat(kTokenPrefix, token.first), Value::text(token.second));
  }
}

}  // namespace

ChatTexts chat_templates_of(const Metadata& keys) {
  ChatTexts templates = texts_under(keys, kNamedPrefix);
  if (const std::string usual = keys.text("tokenizer.chat_template", ""); !usual.empty())
    templates["default"] = usual;
  return templates;
}

ChatTexts chat_tokens_of(const Metadata& keys) {
  const auto texts = keys.texts("tokenizer.ggml.tokens", kMaxVocabulary);
  ChatTexts tokens = texts_under(keys, kTokenPrefix);
  for (const auto& [name, role] : kTokenRoles) {
    // Old files have -1, as an unsigned number, for a role without a token.
    const int64_t id =
        keys.integer(concat("tokenizer.ggml.", role, "_token_id"), -1, INT64_MAX, -1);
    if (id >= 0 && id < std::ssize(texts)) tokens.emplace(name, texts[id]);
  }
  std::erase_if(tokens, [](const auto& token) { return token.second.empty(); });
  return tokens;
}

void import_chat_templates(const fs::path& folder, const Json& settings, ModelData& model) {
  std::set<std::string> names;
  const Templates templates = read_templates(folder, settings, model.files);
  for (const auto& [given, text] : templates) {
    if (given.empty() || text.empty()) continue;
    const std::string name = key_name(given);
    if (name != "default") names.insert(name);
    model.metadata.set("tokenizer.chat_template" + (name == "default" ? "" : "." + name),
                       Value::text(text));
  }
  if (!names.empty()) {
    model.metadata.set("tokenizer.chat_templates",
                       Value::array(std::vector<std::string>(names.begin(), names.end())));
  }
  keep_used_tokens(templates, settings, model.metadata);
}

}  // namespace tileq
