#include "models/checkpoint/vocabulary/named_tokens.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>

namespace tileq {
namespace {

// The roles that every tokenizer has.
constexpr std::array<std::string_view, 7> kRoleKeys = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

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

}  // namespace

std::vector<Json> role_tokens(const Json& settings) {
  std::vector<Json> tokens;
  for (const std::string_view role : kRoleKeys)
    tokens.push_back(member(settings, std::string(role)));
  return tokens;
}

std::vector<Json> further_tokens(const SettingsFile& settings, const SettingsFile& map) {
  std::vector<Json> tokens;
  const Roles roles = own_roles(settings, map);
  for (const auto& entry : roles.entries()) tokens.push_back(entry.second);
  for (const Json& token : listed_tokens(settings.json, map.json)) tokens.push_back(token);
  return tokens;
}

}  // namespace tileq
