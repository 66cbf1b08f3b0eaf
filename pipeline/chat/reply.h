// The assistant's turn: how it is sampled, where it ends, and which part of it is reasoning.
#pragma once

#include "pipeline/chat/template.h"
#include "pipeline/jobs/generate.h"

namespace tileq {

struct ReplyOptions {
  // For a setting of the sampler that is left to the model.
  static constexpr int32_t kUnset = INT32_MIN;

  TemplateOptions chat_template{};
  SamplingOptions sampling{.count = -1,
                           .sampler = {.temperature = kUnset,
                                       .top_k = kUnset,
                                       .seed = std::random_device{}(),
                                       .top_p = kUnset,
                                       .min_p = kUnset,
                                       .repeat_penalty = kUnset,
                                       .repeat_window = kUnset}};
};

void list_options(OptionList& list, ReplyOptions& options);

// Fills in what is unset from the general.sampling keys, or failing those as llama.cpp does. It
// warns of a key that it cannot use.
SamplerOptions with_model_defaults(SamplerOptions sampler, const Metadata& keys, Monitor& monitor);

struct ChatPrompt {
  std::string text;
  std::vector<int32_t> tokens;
  ReplyForm form;
};

// Its `text` is all that the model wrote, with the control tokens that mark reasoning and calls.
struct Reply : Generation {
  std::string content;
  std::string reasoning;

  // Sets those two from the text.
  void split(const ReplyForm& form);
};

// The texts of a vocabulary's control tokens, by id.
using ControlTokens = std::map<int32_t, std::string>;
ControlTokens control_tokens_of(const Metadata& keys);

// It refers to all three.
Wording reply_wording(const Tokenizer& tokenizer, const ControlTokens& controls,
                      const ReplyForm& form);

}  // namespace tileq
