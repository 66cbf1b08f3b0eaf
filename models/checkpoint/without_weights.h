// What can be done with a Hugging Face folder whose weights have not been fetched.
#pragma once

#include <filesystem>

#include "ggml/model_data.h"

namespace tileq {

// Refuses a config.json that open_model would refuse.
void check_config(const std::filesystem::path& folder);

// The keys of its shape and its tokenizer, without tensors.
ModelData open_tokenizer(const std::filesystem::path& folder);

}  // namespace tileq
