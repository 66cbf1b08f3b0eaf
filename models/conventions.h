#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "ggml/metadata.h"
#include "models/mix_rule.h"
#include "quants/engine.h"

namespace tileq {

using TokenTest = bool (*)(std::string_view token);

// What llama.cpp and ik_llama.cpp do with the files of one architecture. That is all that
// quantizing needs, and the defaults serve an architecture that tileq does not know.
class Conventions {
 public:
  explicit Conventions(std::string_view gguf_name) : name(gguf_name) {}
  virtual ~Conventions() = default;

  const std::string name;  // general.architecture.

  // For mixes, of any tensor but the embeddings and the output matrix.
  virtual Role role_of(std::string_view tensor) const;
  // They go before the rules of either engine.
  virtual std::span<const mix::Rule> mix_rules() const { return {}; }
  // Whether ik_llama.cpp takes such a model for one of 8B, which some of its mixes ask.
  virtual bool counts_as_8b(int64_t /*layers*/, int64_t /*width*/) const { return false; }

  // Of a model with those keys. It may refuse keys that it cannot read.
  virtual bool runs_in(Engine /*engine*/, const Metadata& /*keys*/) const { return true; }
  // Whether their loaders do not expect a tensor of that name.
  virtual bool engines_refuse(std::string_view /*tensor*/) const { return false; }

  // Other converters drop the tokenizer's `rstrip` flags. Unless null, this picks the added tokens
  // of a SentencePiece vocabulary that are then taken to have one.
  virtual TokenTest implied_rstrip() const { return nullptr; }
};

// By general.architecture, whatever that is.
const Conventions& conventions_of(const Metadata& metadata);

}  // namespace tileq
