// The text that a job scores, calibrates on or continues.
#pragma once

#include "models/text/text_file.h"
#include "models/tokenizer/tokenizer.h"
#include "pipeline/chat/conversations.h"
#include "pipeline/monitor.h"
#include "pipeline/options.h"

namespace tileq {

struct TextOptions {
  std::string file{};
  bool strip_cr = false;
  // If it is not set, a prompt's are expanded and a file's are not.
  std::optional<bool> escapes{};
  // Whether a file to be cut into chunks holds JSON lines. If it is not set, the file shows it.
  std::optional<bool> conversations{};
  TemplateOptions chat_template{};
};

// All but the file, whose name differs between jobs.
void list_reading(OptionList& list, TextOptions& text);
// For a file that is cut into chunks.
void list_conversations(OptionList& list, TextOptions& text);

class TextInput {
 public:
  // Both must outlive it.
  TextInput(const TextOptions& options, Monitor& monitor);

  std::string whole() { return start(SIZE_MAX); }

  // As llama-perplexity takes them: without a last newline. If `chunks` is positive, only enough
  // of the file for so many, or for two, is read. Conversations are rendered by the template of
  // the `model` of the first call.
  std::vector<int32_t> tokens(const ModelData& model, const Tokenizer& tokenizer, int64_t context,
                              int64_t chunks, bool parse_special = false);

 private:
  std::string start(size_t bytes, bool without_last_newline = false);
  bool has_conversations();

  const TextOptions& options_;
  Monitor& monitor_;
  TextFile file_;
  std::optional<bool> has_conversations_;
  std::optional<Conversations> conversations_;
  bool has_warned_ = false;
};

}  // namespace tileq
