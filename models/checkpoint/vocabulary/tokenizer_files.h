// The files that describe a folder's tokenizer, in any of their generations.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "models/checkpoint/json_file.h"
#include "models/checkpoint/vocabulary/piece_model.h"
#include "models/checkpoint/vocabulary/tokenizer_class.h"
#include "models/tokenizer/token_families.h"

namespace tileq {

inline constexpr const char* kQwen35Class = "Qwen3_5Tokenizer";

struct TokenizerFiles {
  std::filesystem::path source;  // The one to blame for a fault in the vocabulary.
  // tokenizer.json, or what the other files of a BPE amount to. Null if there is only `pieces`.
  Json tokenizer;
  std::optional<PieceModel> pieces;  // tokenizer.model.
  bool is_byte_level = false;
  Json settings;   // tokenizer_config.json, with special_tokens_map.json where that counts.
  Json old_added;  // added_tokens.json.
  std::vector<Json> named;  // See named_tokens.h.
  // Of transformers' class for it, without "Fast". Empty for one that takes the files as they are.
  std::string class_name;
  TokenFamily family;
};

// `config` is config.json. Every path that counts is added to `paths`, whether it exists or not.
TokenizerFiles read_tokenizer_files(const std::filesystem::path& folder, const Json& config,
                                    const TokenizerClass& usual_class,
                                    std::vector<std::filesystem::path>& paths);

}  // namespace tileq
