#pragma once

#include <filesystem>

#include "ggml/model_data.h"
#include "models/checkpoint/json_file.h"

namespace tileq {

// Adds the general keys that describe a model, from the YAML at the top of its README.md, and then
// from its name. `config` is config.json. A card that cannot be read draws only a warning.
void import_model_card(const std::filesystem::path& folder, const Json& config, ModelData& model);

}  // namespace tileq
