// A conversation that goes on, turn by turn, within the model's context.
#pragma once

#include "pipeline/language_model.h"

namespace tileq {

struct DialogueOptions {
  std::string model{};
  std::string system{};
  std::string system_file{};
  PromptOptions first{};  // The first message, if it is given.
  ReplyOptions reply{};
  ModelOptions loading{};
};

void list_options(OptionList& list, DialogueOptions& options);

class Dialogue {
 public:
  // Tries the template, and then loads the model. `monitor` must outlive it.
  Dialogue(const DialogueOptions& options, Monitor& monitor);

  // That of the options, which the caller should say first.
  const std::optional<std::string>& first_message() const { return first_; }

  // Adds the message and the reply to it, which is the monitor's output. When the context runs
  // short, the oldest turns are forgotten, with a warning. If it is cancelled, what the model has
  // written so far stays as its reply. After a refusal, the conversation is as it was.
  Reply say(const std::string& message);

  // Forgets all but the system prompt.
  void clear() { turns_.clear(); }

 private:
  struct Turn {
    std::string message;
    std::string content;
    std::string reasoning;
  };

  ChatPrompt prompt(size_t first_turn, const std::string& message);
  size_t first_turn_within(int64_t tokens, const std::string& message);

  Monitor& monitor_;
  ReplyOptions options_;
  std::optional<std::string> system_;
  std::optional<std::string> first_;
  LanguageModel model_;
  std::vector<Turn> turns_;
};

// The reply to the first message, which the options must give.
Reply chat_once(const DialogueOptions& options, Monitor& monitor);

}  // namespace tileq
