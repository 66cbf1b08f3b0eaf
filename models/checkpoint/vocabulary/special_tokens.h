// The tokens that have a role: BOS, EOS and the like.
#pragma once

#include <span>

#include "ggml/model_data.h"
#include "models/checkpoint/vocabulary/token_list.h"
#include "models/checkpoint/vocabulary/tokenizer_files.h"

namespace tileq {

// Of the tokens that the settings name as special.
std::set<std::string> named_token_texts(const TokenizerFiles& files);
// Like transformers, makes an added token of each of those that is not one yet.
void define_named_tokens(const TokenizerFiles& files, TokenList& list);

// Sets their ids, and which of them a text gets. `config` is config.json, and `stop_ids` end a
// text, as EOS does.
void import_special_tokens(const TokenizerFiles& files, const Json& config,
                           std::span<const int64_t> stop_ids, const TokenList& list,
                           ModelData& model);
// For a file that is to be written, once those keys are set.
void warn_of_appended_eos(const TokenizerFiles& files, ModelData& model);

}  // namespace tileq
