// What both kinds of tokenizer read from tokenizer.json.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "models/checkpoint/json_file.h"

namespace tileq {

inline std::string type_of(const Json& step) { return value_or<std::string>(step, "type", ""); }

// Normalizers, pre-tokenizers and post-processors are each nothing, one step or a Sequence.
inline std::vector<const Json*> steps_of(const Json& stage, const std::string& list_key) {
  if (stage.is_null()) return {};
  if (type_of(stage) != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& step : stage.at(list_key)) {
    for (const Json* inner : steps_of(step, list_key)) steps.push_back(inner);
  }
  return steps;
}

// Without marks for the inside or the end of a word.
inline bool is_plain_bpe(const Json& model) {
  return value_or<std::string>(model, "type", "BPE") == "BPE" &&
         value_or<std::string>(model, "continuing_subword_prefix", "").empty() &&
         value_or<std::string>(model, "end_of_word_suffix", "").empty();
}

inline std::unordered_set<int64_t> added_ids(const Json& tokenizer) {
  std::unordered_set<int64_t> ids;
  for (const Json& token : member(tokenizer, "added_tokens")) {
    ids.insert(required<int64_t>(token, "id"));
  }
  return ids;
}

// Best first, each as two tokens with a space between.
inline std::vector<std::string> merges_of(const Json& model) {
  std::vector<std::string> merges;
  for (const Json& merge : model.at("merges")) {
    merges.push_back(merge.is_string()
                         ? merge.get<std::string>()
                         : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>());
  }
  return merges;
}

}  // namespace tileq
