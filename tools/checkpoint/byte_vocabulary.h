// The keys of a byte-level BPE vocabulary.
#pragma once

#include "tools/checkpoint/token_list.h"
#include "tools/checkpoint/tokenizer_files.h"

namespace tileq {

// Defines all but the added tokens, and sets the kind, the pre-tokenizer and the merges.
void import_byte_level(const TokenizerFiles& files, TokenList& list, Metadata& metadata);

}  // namespace tileq
