// SentencePiece's tokenizer.model, a protocol buffer.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/tokenizer/token_type.h"

namespace tileq {

struct PieceModel {
  struct Piece {
    std::string text;
    float score = 0;
    TokenType type = kNormalToken;
  };
  std::vector<Piece> pieces;  // By id.
  bool space_prefix = true;
};

// Refuses any model but BPE with byte fallback, on text that is not normalized.
PieceModel read_piece_model(const std::filesystem::path& path);

}  // namespace tileq
