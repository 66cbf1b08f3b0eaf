// The keys of a SentencePiece vocabulary, from either of its files or from both.
#pragma once

#include "models/checkpoint/vocabulary/token_list.h"
#include "models/checkpoint/vocabulary/tokenizer_files.h"

namespace tileq {

// Defines all but the added tokens, and sets the kind, the scores or merges, and the space prefix.
void import_pieces(const TokenizerFiles& files, TokenList& list, Metadata& metadata);

// In Gemma's form of tokenizer.json, runs of spaces are added tokens that are spelled with marks,
// and that only its merges reach. Engines look for added tokens in the raw text and never merge
// them, so this spells them with spaces, as llama.cpp's converter does.
void spell_runs_of_spaces(const TokenizerFiles& files, TokenList& list);

}  // namespace tileq
