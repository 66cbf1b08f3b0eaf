#pragma once

#include <filesystem>
#include <map>

#include "ggml/model_data.h"
#include "models/checkpoint/json_file.h"

namespace tileq {

// `settings` is tokenizer_config.json. The model must have its tokenizer's keys.
void import_chat_templates(const std::filesystem::path& folder, const Json& settings,
                           ModelData& model);

using ChatTexts = std::map<std::string, std::string>;

// By name, the usual one's being "default".
ChatTexts chat_templates_of(const Metadata& keys);
// The variables that stand for special tokens in a template, such as bos_token.
ChatTexts chat_tokens_of(const Metadata& keys);

}  // namespace tileq
