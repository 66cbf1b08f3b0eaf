#pragma once

#include <filesystem>
#include <span>

#include "ggml/model_data.h"
#include "tools/checkpoint/json_file.h"

namespace tileq {

// Adds the tokenizer keys, from the folder's files, to a model that already has its embeddings.
// `config` is config.json, and `stop_ids` end a text, as the tokenizer's own EOS does.
void import_vocabulary(const std::filesystem::path& folder, const Json& config,
                       std::span<const int64_t> stop_ids, ModelData& model);

}  // namespace tileq
