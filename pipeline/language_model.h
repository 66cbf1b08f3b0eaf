#pragma once

#include "pipeline/chat/reply.h"

namespace tileq {

struct ModelOptions {
  int64_t context = 0;  // The model's own, up to kUsualContext.
  int64_t micro_batch = 512;
  RunOptions run{};
};

// A model's own context can need more memory than its weights.
inline constexpr int64_t kUsualContext = 4096;

void list_options(OptionList& list, ModelOptions& options);

// A model that stays open between calls. Its weights are checked and loaded by the first call that
// needs them, so tokenizing is cheap, and works for architectures that tileq cannot run. Each call
// starts from an empty cache, but for a reply, which reuses what the reply before it ran.
class LanguageModel {
 public:
  LanguageModel(std::string path, const ModelOptions& options, Monitor& monitor);

  const Metadata& metadata() const { return data_.metadata; }
  const Tokenizer& tokenizer() const { return tokenizer_; }

  // Control tokens give no text. Refuses an id outside the vocabulary.
  std::string detokenize(std::span<const int32_t> tokens) const;

  // A row for each of the last `outputs` tokens.
  std::vector<float> logits(std::span<const int32_t> tokens, int64_t outputs, Monitor& monitor);

  Generation generate(std::string_view prompt, const SamplingOptions& options, Monitor& monitor);

  // As ChatTemplate::render, with the text's tokens.
  ChatPrompt render(std::string_view conversation, const TemplateOptions& options, bool prompts);
  // The assistant's next turn in a conversation, which is JSON.
  Reply chat(std::string_view conversation, const ReplyOptions& options, Monitor& monitor);
  // The second half of that, with a sampler that has no setting unset. Its seed is offset by the
  // prompt's length, so that turns draw differently. `reply` has the text so far if this throws.
  void answer(const ChatPrompt& prompt, SamplingOptions options, Monitor& monitor, Reply& reply);

  // The keys, with those for chat, which a folder yields only when they are asked for.
  const Metadata& chat_keys();
  int64_t context() const;
  Context& load(Monitor& monitor);

 private:
  std::string path_;
  ModelOptions options_;
  ModelData data_;
  Tokenizer tokenizer_;
  std::optional<Context> loaded_;

  std::filesystem::path folder_;  // Empty for a GGUF file.
  std::optional<Metadata> chat_keys_;
  ControlTokens controls_;
  TemplateOptions template_options_;
  std::unique_ptr<ChatTemplate> template_;
  std::vector<int32_t> held_;  // The tokens in the cache, if a reply left them there.
};

}  // namespace tileq
