#pragma once

#include <filesystem>

#include "ggml/model_data.h"
#include "models/checkpoint/json_file.h"

namespace tileq {

// tileq does not use them, but engines that chat do. `settings` is tokenizer_config.json.
void import_chat_templates(const std::filesystem::path& folder, const Json& settings,
                           ModelData& model);

}  // namespace tileq
