// A file of conversations, one to a line, as a text to calibrate on or to score.
#pragma once

#include "models/text/text_file.h"
#include "models/tokenizer/tokenizer.h"
#include "pipeline/chat/template.h"
#include "pipeline/monitor.h"

namespace tileq {

// Judges by the file's start and its name. It warns of JSON that will be taken as plain text.
bool holds_conversations(TextFile& file, const std::string& name, Monitor& monitor);

class Conversations {
 public:
  // `file` must outlive it.
  Conversations(TextFile& file, std::string name, const ModelData& model,
                const TemplateOptions& options);

  // Of one conversation after another, with control tokens parsed and no BOS added. It reads only
  // as many lines as the `wanted` tokens need, and names a bad one by its number.
  std::vector<int32_t> tokens(const Tokenizer& tokenizer, size_t wanted);
  // Of the conversations that it has read.
  int64_t count() const { return std::ssize(rendered_); }

 private:
  std::optional<std::string> next_line();
  bool render_next();

  TextFile& file_;
  std::string name_;
  ChatTemplate template_;
  std::string text_;  // The start of the file.
  size_t asked_bytes_ = 0;
  size_t offset_ = 0;
  int64_t line_ = 0;
  std::vector<std::string> rendered_;  // Kept, so that each model of a comparison gets the same.
};

}  // namespace tileq
