#pragma once

#include <filesystem>

#include "ggml/model_data.h"
#include "tools/checkpoint/json_file.h"

namespace tileq {

// Adds the tokenizer keys, from the folder's tokenizer.json or tokenizer.model and their settings,
// to a model that already has its embeddings. `config` is config.json.
void import_vocabulary(const std::filesystem::path& folder, const Json& config, ModelData& model);

}  // namespace tileq
