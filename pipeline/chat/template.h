// Turns conversations into the text that a model was trained on.
#pragma once

#include <filesystem>
#include <memory>

#include "ggml/model_data.h"
#include "pipeline/options.h"

namespace tileq {

namespace python {
class Worker;
}

struct TemplateOptions {
  std::string name{};  // Of one of the model's templates, or else Jinja's source.
  std::string file{};
  std::string variables{};  // A JSON object.
  std::string reasoning = "auto";

  bool operator==(const TemplateOptions&) const = default;
};

void list_options(OptionList& list, TemplateOptions& options);

// The absolute path of the Hugging Face folder that a model was read from. Empty for a GGUF file.
std::filesystem::path folder_of(const ModelData& model);
// A model's keys, with the templates and sampling settings that opening a `folder` passes over.
Metadata with_chat_keys(const Metadata& keys, const std::filesystem::path& folder);

// What a template writes around a reply, without spaces at the ends. Any of them may be empty.
struct ReplyForm {
  std::string before_reasoning{};  // Empty beside a `between`, if the prompt opens the reasoning.
  std::string between{};           // The reasoning and the content.
  std::string before_content{};    // In a reply without reasoning.
  std::string after{};
};

struct RenderedChat {
  std::string text;  // It has any BOS that the model wants, so none may be added.
  ReplyForm form;    // Only with a generation prompt.
};

inline constexpr size_t kMaxConversationBytes = 16 << 20;

// A model's template, in Jinja2's sandbox, in a process with bounds on its time, memory and output.
class ChatTemplate {
 public:
  // Refuses a model without a template, unless the options give one.
  ChatTemplate(const Metadata& keys, const TemplateOptions& options);
  ~ChatTemplate();

  // `conversation` is JSON, in a form that docs/chat.md lists. If `prompts`, the text ends with the
  // start of the assistant's turn. After a refusal, it can still be used.
  RenderedChat render(std::string_view conversation, bool prompts);

 private:
  void start();

  std::map<std::string, std::string> templates_;
  std::map<std::string, std::string> tokens_;  // By the names of their variables.
  TemplateOptions options_;
  std::unique_ptr<python::Worker> worker_;
};

}  // namespace tileq
