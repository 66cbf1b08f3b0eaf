// The keys of a SentencePiece vocabulary, from either of its files or from both.
#pragma once

#include "models/checkpoint/vocabulary/token_list.h"
#include "models/checkpoint/vocabulary/tokenizer_files.h"

namespace tileq {

// Defines all but the added tokens, and sets the kind, the scores and the space prefix.
void import_pieces(const TokenizerFiles& files, TokenList& list, Metadata& metadata);

}  // namespace tileq
