#pragma once

#include <filesystem>
#include <span>

#include "ggml/model_data.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/checkpoint/vocabulary/tokenizer_class.h"

namespace tileq {

// Adds the tokenizer keys, from the folder's files, to a model that already has its embeddings.
// `config` is config.json, and `stop_ids` end a text, as the tokenizer's own EOS does. Chat
// templates are read only for a whole file.
void import_vocabulary(const std::filesystem::path& folder, const Json& config,
                       const TokenizerClass& usual_class, std::span<const int64_t> stop_ids,
                       Need need, ModelData& model);

}  // namespace tileq
