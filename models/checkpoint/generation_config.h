#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "ggml/model_data.h"
#include "models/checkpoint/json_file.h"

namespace tileq {

struct GenerationConfig {
  std::vector<int64_t> stop_ids;
  Metadata sampling;  // The general.sampling keys.
};

// From generation_config.json and `config`, which is config.json. As in transformers, a broken
// generation_config.json is passed over. `model` notes the file, and any warning.
GenerationConfig read_generation_config(const std::filesystem::path& folder, const Json& config,
                                        ModelData& model);

// The type that engines expect of a general.sampling key. Empty for any other key.
std::optional<ValueType> sampling_key_type(std::string_view key);

}  // namespace tileq
