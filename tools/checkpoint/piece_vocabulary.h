// The keys of a SentencePiece vocabulary, from either of its files or from both.
#pragma once

#include <optional>

#include "tools/checkpoint/piece_model.h"
#include "tools/checkpoint/token_list.h"

namespace tileq {

// Defines all but the added tokens, and sets the kind, the scores and the space prefix. `tokenizer`
// is tokenizer.json, or null if there is only `model`. `settings` is tokenizer_config.json.
void import_pieces(const Json& tokenizer, const std::optional<PieceModel>& model,
                   const Json& settings, TokenList& list, Metadata& metadata);

}  // namespace tileq
