// The special tokens that a tokenizer's settings name, each by a text or an object, in the order in
// which transformers gives new ones their ids. Some may come twice, or be null.
#pragma once

#include <filesystem>
#include <vector>

#include "models/checkpoint/json_file.h"

namespace tileq {

struct SettingsFile {
  const std::filesystem::path& path;
  const Json& json;  // Empty if the file is absent or does not count.
};

// Those with the roles that every tokenizer has.
std::vector<Json> role_tokens(const Json& settings);
// The others. `settings` is tokenizer_config.json, and `map` is special_tokens_map.json.
std::vector<Json> further_tokens(const SettingsFile& settings, const SettingsFile& map);

}  // namespace tileq
