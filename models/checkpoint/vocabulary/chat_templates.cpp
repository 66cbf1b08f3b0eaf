#include "models/checkpoint/vocabulary/chat_templates.h"

#include <map>
#include <set>

#include "base/letters.h"
#include "base/placeholder.h"
#include "models/text/text.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;
using Templates = std::map<std::string, std::string>;  // By name.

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

}  // namespace

void import_chat_templates(const fs::path& folder, const Json& settings, ModelData& model) {
  std::set<std::string> names;
  for (const auto& [given, text] : read_templates(folder, settings, model.files)) {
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
}

}  // namespace tileq
