// The jobs that take a prompt.
#pragma once

#include "models/sampler.h"
#include "pipeline/loading.h"
#include "pipeline/text_input.h"

namespace tileq {

// A text that is given as it is, or in a file.
struct PromptOptions : TextOptions {
  std::string prompt{};
};

std::string prompt_text(const PromptOptions& text, Monitor& monitor);

struct EncodingOptions {
  bool no_bos = false;
  bool no_parse_special = false;
};

struct TokenizeOptions {
  std::string model{};
  PromptOptions text{};
  EncodingOptions encoding{};
};

void list_options(OptionList& list, EncodingOptions& options);
void list_options(OptionList& list, TokenizeOptions& options);

std::vector<int32_t> encode_text(const Tokenizer& tokenizer, std::string_view text,
                                 const EncodingOptions& options);
std::vector<int32_t> tokenize_text(const TokenizeOptions& options, Monitor& monitor);

struct SamplingOptions {
  int64_t count = 64;  // Negative to fill the context.
  SamplerOptions sampler{};
};

struct GenerateOptions {
  std::string model{};
  PromptOptions text{};
  SamplingOptions sampling{};
  int64_t context = 0;  // The model's own.
  int64_t micro_batch = 512;
  bool shows_prompt = true;  // Whether the monitor's output starts with it.
  RunOptions run{};
};

void list_options(OptionList& list, SamplingOptions& options);
void list_options(OptionList& list, GenerateOptions& options);

struct Generation {
  enum class Stop { kEndOfText, kCount, kFullContext };

  std::string text;  // Without the prompt.
  std::vector<int32_t> tokens;
  Stop stop = Stop::kCount;
  double seconds = 0;
  int64_t prompt_tokens = 0;
  int64_t reused_tokens = 0;  // Those of the prompt that did not have to be run.
};

// How tokens are read.
struct Wording {
  // Whether the token ends the text, which so far is `text`.
  std::function<bool(int32_t id, std::string_view text)> ends;
  std::function<std::string(int32_t id, bool is_first)> spell;
};

// Continues `prompt`, which must fit the context. `held` is the tokens that the model's sequence 0
// has run, and is kept up to date. Those that the prompt starts with are not run again, if the
// model's state can go back to them. `result` has the text so far, even if this throws.
void generate_tokens(Context& model, std::vector<int32_t>& held, std::span<const int32_t> prompt,
                     const SamplingOptions& options, const Wording& wording, Monitor& monitor,
                     Generation& result);

struct Prompt {
  // An empty text starts from BOS. Refuses more tokens than `context`.
  Prompt(const Tokenizer& tokenizer, std::string_view text, int64_t context);

  std::vector<int32_t> tokens;
  bool is_empty;
};

// From an empty cache. The monitor's output is the new text, in whole characters until its end.
Generation continue_prompt(Context& model, const Tokenizer& tokenizer, const Prompt& prompt,
                           const SamplingOptions& options, Monitor& monitor);
// It loads the model with no more context than it needs.
Generation generate_text(const GenerateOptions& options, Monitor& monitor);

}  // namespace tileq
