#include "models/checkpoint/vocabulary/tokenizer_files.h"

#include <algorithm>
#include <array>
#include <map>
#include <sstream>

#include "base/placeholder.h"
#include "models/checkpoint/vocabulary/tokenizer_json.h"
#include "models/text/text.h"
#include "models/tokenizer/pre_tokenizer.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

// The roles that every tokenizer has.
constexpr std::array<std::string_view, 7> kRoleKeys = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

struct SettingsFile {
  const std::filesystem::path& path;
  const Json& json;  // Empty if the file is absent or does not count.
};

constexpr const char* kExtra = "extra_special_tokens";
constexpr const char* kAdditional = "additional_special_tokens";  // Its older name.
constexpr const char* kSpecific = "model_specific_special_tokens";

// Tokens by their roles. As in Python, a role that comes again keeps its place.
class Roles {
 public:
  void set(const std::string& role, const Json& token) {
    const auto [place, is_new] = places_.emplace(role, entries_.size());
    if (is_new) entries_.emplace_back(role, nullptr);
    entries_[place->second].second = token;
  }
  // Those of the object under `key`, if there is one.
  void set_all(const SettingsFile& file, const std::string& key) {
    const Json& tokens = member(file.json, key);
    if (!tokens.is_object() || tokens.empty()) return;
    for (const std::string& role : read_keys_in_order(file.path, key)) {
      set(role, member(tokens, role));
    }
  }
  const std::vector<std::pair<std::string, Json>>& entries() const { return entries_; }

 private:
  std::vector<std::pair<std::string, Json>> entries_;
  std::map<std::string, size_t> places_;
};

std::vector<std::string> own_role_keys(const SettingsFile& file) {
  if (file.json.empty()) return {};
  std::vector<std::string> keys = read_keys_in_order(file.path);
  std::erase_if(keys, [](const std::string& key) {
    return !key.ends_with("_token") || std::ranges::count(kRoleKeys, key) > 0;
  });
  return keys;
}

// The older name yields to the newer, unless that holds nothing.
const char* list_key(const Json& settings) {
  return settings.contains(kAdditional) && member(settings, kExtra).empty() ? kAdditional : kExtra;
}

// transformers gathers the settings' plain texts into a group, which replaces any that they name as
// model_specific_special_tokens. Other roles go before that group.
Roles own_roles(const SettingsFile& settings, const SettingsFile& map) {
  Roles roles;
  Roles group;
  for (const std::string& key : own_role_keys(settings)) {
    const Json& token = member(settings.json, key);
    if (token.is_string()) group.set(key, token);
    if (member(token, "__type") == "AddedToken") roles.set(key, token);
  }
  group.set_all(settings, list_key(settings.json));
  if (group.entries().empty()) group.set_all(settings, kSpecific);
  for (const std::string& key : own_role_keys(map)) roles.set(key, member(map.json, key));
  group.set_all(map, kExtra);
  for (const auto& [role, token] : group.entries()) roles.set(role, token);
  return roles;
}

// The tokens without a role. The map may lengthen the settings' list under the newer name, but its
// list under the older name counts only if there is no other.
Json listed_tokens(const Json& settings, const Json& map) {
  std::optional<Json> list;
  if (const char* key = list_key(settings); settings.contains(key) && !settings[key].is_object()) {
    list = settings[key];
  }
  if (const Json& more = member(map, kExtra); more.is_array()) {
    if (!list || !list->is_array()) list = Json::array();
    list->insert(list->end(), more.begin(), more.end());
  } else if (more.is_object()) {
    list.reset();
  }
  if (list) return *list;
  if (map.contains(kAdditional)) return map[kAdditional];
  return list_key(settings) == std::string_view(kExtra) ? member(settings, kAdditional) : Json();
}

// The tokens beyond those roles, in the order in which new ones get their ids. `settings` is
// tokenizer_config.json, and `map` is special_tokens_map.json.
std::vector<Json> further_special_tokens(const SettingsFile& settings, const SettingsFile& map) {
  std::vector<Json> tokens;
  const Roles roles = own_roles(settings, map);
  for (const auto& entry : roles.entries()) tokens.push_back(entry.second);
  for (const Json& token : listed_tokens(settings.json, map.json)) tokens.push_back(token);
  return tokens;
}

std::string class_of(const Json& settings, const Json& config) {
  std::string name =
      value_or(settings, "tokenizer_class", value_or<std::string>(config, "tokenizer_class", ""));
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  if (!name.empty()) return name;
  const auto model_type = value_or<std::string>(config, "model_type", "");
  if (model_type.starts_with("qwen")) return "Qwen2Tokenizer";
  return model_type == "gpt2" ? "GPT2Tokenizer" : "";
}

// For these models, transformers overrules the class that the folder names.
bool has_generic_class(const std::string& class_name, const Json& config) {
  const Json& type = member(config, "model_type");
  return class_name == "PreTrainedTokenizer" || class_name == "TokenizersBackend" ||
         type == "mistral" || type == "ministral" || type == "mixtral" || type == "phi3";
}

bool is_sentence_piece(const Json& tokenizer) {
  const Json& model = tokenizer.at("model");
  const auto steps = steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers");
  return is_plain_bpe(model) && value_or(model, "byte_fallback", false) &&
         (steps.empty() || type_of(*steps.back()) != "ByteLevel");
}

Json read_merges(const fs::path& path) {
  const std::string text = read_text(path);
  Json merges = Json::array();
  concerning(path.string(), [&] {
    refuse_placeholder(text);
    std::istringstream lines(replace_all(text, "\r\n", "\n"));
    for (std::string line; std::getline(lines, line);) {
      if (line.empty() || line.starts_with("#version")) continue;
      if (std::ranges::count(line, ' ') != 1)
        fail("the merge '", line.substr(0, 100), "' is not two tokens");
      if (std::ssize(merges) == kMaxVocabulary) fail("there are over ", kMaxVocabulary, " merges");
      merges.push_back(line);
    }
  });
  return merges;
}

// vocab.json and merges.txt leave all else to the class.
void read_plain_bpe(const fs::path& vocabulary, const fs::path& merges, TokenizerFiles& files) {
  const bool is_qwen = files.class_name == "Qwen2Tokenizer";
  if (!is_qwen && files.class_name != "GPT2Tokenizer") {
    fail(vocabulary.string(),
         ": without tokenizer.json, 'tokenizer_class' must be GPT2Tokenizer or "
         "Qwen2Tokenizer, not '",
         files.class_name, "'; save the tokenizer again with transformers");
  }
  Json& tokenizer = files.tokenizer;
  tokenizer["model"]["vocab"] = read_json(vocabulary);
  tokenizer["model"]["merges"] = read_merges(merges);
  Json& steps = tokenizer["pre_tokenizer"]["pretokenizers"];
  if (is_qwen) {
    steps.push_back({{"type", "Split"},
                     {"behavior", "Isolated"},
                     {"pattern", {{"Regex", find_pre_tokenizer("qwen2")->patterns[0]}}}});
    tokenizer["normalizer"]["type"] = "NFC";
  }
  steps.push_back({{"type", "ByteLevel"}, {"use_regex", !is_qwen}});
  tokenizer["pre_tokenizer"]["type"] = "Sequence";
  for (const char* role : {is_qwen ? "pad_token" : "bos_token", "eos_token", "unk_token"}) {
    files.settings.emplace(role, "<|endoftext|>");
  }
}

}  // namespace

TokenizerFiles read_tokenizer_files(const fs::path& folder, const Json& config,
                                    std::vector<fs::path>& paths) {
  const auto path_of = [&](const char* name) { return paths.emplace_back(folder / name); };
  const fs::path json_path = path_of("tokenizer.json");
  const fs::path pieces_path = path_of("tokenizer.model");
  const fs::path vocabulary_path = path_of("vocab.json");
  const fs::path settings_path = path_of("tokenizer_config.json");

  TokenizerFiles files;
  files.settings = is_present(settings_path) ? read_json(settings_path) : Json::object();
  // This key took the place of two older files.
  const bool is_old = !files.settings.contains("added_tokens_decoder");
  const fs::path map_path = path_of("special_tokens_map.json");
  const Json map = is_old ? read_json_if_present(map_path) : Json();
  const std::vector<Json> further =
      further_special_tokens({settings_path, files.settings}, {map_path, map});
  if (!map.is_null()) files.settings.update(map);
  if (is_old || !is_present(json_path))
    files.old_added = read_json_if_present(path_of("added_tokens.json"));
  files.class_name = concerning(folder.string(), [&] { return class_of(files.settings, config); });

  if (is_present(json_path)) {
    files.source = json_path;
    files.tokenizer = read_json(json_path);
    files.is_byte_level =
        !concerning_json(json_path, [&] { return is_sentence_piece(files.tokenizer); });
  } else if (is_present(pieces_path)) {
    files.source = pieces_path;
  } else if (is_present(vocabulary_path)) {
    files.source = vocabulary_path;
    files.is_byte_level = true;
    read_plain_bpe(vocabulary_path, path_of("merges.txt"), files);
  } else {
    fail(folder.string(), ": it has neither tokenizer.json nor tokenizer.model, nor vocab.json",
         is_present(folder / "tekken.json")
             ? ". tileq does not read tekken.json; save the tokenizer again with transformers"
             : "");
  }
  if (has_generic_class(files.class_name, config)) files.class_name.clear();
  for (const std::string_view role : kRoleKeys) {
    files.named.push_back(member(files.settings, std::string(role)));
  }
  files.named.insert(files.named.end(), further.begin(), further.end());
  // Beside a byte-level tokenizer.json, a tokenizer.model is of another format.
  if (!files.is_byte_level && is_present(pieces_path)) files.pieces = read_piece_model(pieces_path);
  return files;
}

}  // namespace tileq
