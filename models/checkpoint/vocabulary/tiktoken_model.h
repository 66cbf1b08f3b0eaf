// Kimi's tiktoken.model: on each line, the bytes of a token in base64, and its rank.
#pragma once

#include <filesystem>

#include "models/checkpoint/vocabulary/token_list.h"
#include "models/checkpoint/vocabulary/tokenizer_files.h"

namespace tileq {

inline constexpr const char* kTiktokenClass = "TikTokenTokenizer";

// Sets the vocabulary and the merges in `files.tokenizer`. The file does not hold the pattern, so
// this refuses settings that name any class but Kimi's.
void read_tiktoken_model(const std::filesystem::path& path, TokenizerFiles& files);

// The class keeps the ids after the ranks for special tokens, and names those that are left over.
void define_reserved_tokens(const TokenizerFiles& files, TokenList& list);

}  // namespace tileq
