#pragma once

#include <filesystem>

#include "ggml/model_data.h"

namespace tileq {

// How much of a Hugging Face folder a caller needs. Each includes those before it.
enum class Need {
  kWeights,
  kTokenizer,
  kWholeFile,  // Also the keys and layouts that only other engines want.
};

// A GGUF file, or a Hugging Face folder seen as the GGUF file that it would convert to without
// loss. Its warnings name a tensor that a GGUF file lacks for its architecture.
ModelData open_model(const std::filesystem::path& path, Need need);

}  // namespace tileq
