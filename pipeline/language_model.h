#pragma once

#include "pipeline/jobs/generate.h"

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
// starts from an empty cache.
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

 private:
  int64_t context() const;
  Context& loaded(Monitor& monitor);

  std::string path_;
  ModelOptions options_;
  ModelData data_;
  Tokenizer tokenizer_;
  std::optional<Context> loaded_;
};

}  // namespace tileq
