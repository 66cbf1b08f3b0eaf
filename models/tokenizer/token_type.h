#pragma once

#include <cstdint>

namespace tileq {

inline constexpr int64_t kMaxVocabulary = 1 << 22;

// The values of tokenizer.ggml.token_type, which are SentencePiece's.
enum TokenType : int32_t {
  kNormalToken = 1,
  kUnknownToken = 2,
  kControlToken = 3,
  kUserToken = 4,
  kUnusedToken = 5,
  kByteToken = 6,
};

}  // namespace tileq
