// The keys of a byte-level BPE vocabulary.
#pragma once

#include "models/checkpoint/vocabulary/token_list.h"
#include "models/checkpoint/vocabulary/tokenizer_files.h"

namespace tileq {

// Defines all but the added tokens, and sets the kind, the pre-tokenizer and the merges.
void import_byte_level(const TokenizerFiles& files, TokenList& list, Metadata& metadata);

// Unlike JSON, a merges.txt that is cut short still parses, but it leaves tokens that no text can
// reach. Refuses it if they are over one in a hundred, and warns of fewer.
void check_merges_file(const TokenizerFiles& files, const TokenList& list,
                       std::vector<std::string>& warnings);

}  // namespace tileq
