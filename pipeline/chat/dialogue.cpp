#include "pipeline/chat/dialogue.h"

#include <fmt/format.h>

#include "models/checkpoint/json_file.h"
#include "models/text/text.h"

namespace tileq {
namespace {

std::optional<std::string> text_if_given(const PromptOptions& options, Monitor& monitor) {
  if (options.prompt.empty() && options.file.empty()) return {};
  std::string text = prompt_text(options, monitor);
  if (!options.file.empty() && text.ends_with('\n')) text.pop_back();
  check_utf8(text);
  return text;
}

std::optional<std::string> system_prompt(const DialogueOptions& options, Monitor& monitor) {
  check_options(options);
  PromptOptions system = options.first;
  system.prompt = options.system;
  system.file = options.system_file;
  return text_if_given(system, monitor);
}

Json message_of(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

}  // namespace

void list_options(OptionList& list, DialogueOptions& options) {
  list_model(list, options.model);
  list.add("--system-prompt", &options.system, "The system prompt (-sys)");
  list.add("--system-prompt-file", &options.system_file, "Or a UTF-8 file with it (-sysf)")
      .file()
      .excludes("--system-prompt");
  list.add("-p,--prompt", &options.first.prompt, "The first message");
  list.add("-f,--file", &options.first.file, "Or a UTF-8 file with it").file().excludes("--prompt");
  list_reading(list, options.first);
  list_options(list, options.reply);
  list_options(list, options.loading);
}

Dialogue::Dialogue(const DialogueOptions& options, Monitor& monitor)
    : monitor_(monitor),
      options_(options.reply),
      system_(system_prompt(options, monitor)),
      first_(text_if_given(options.first, monitor)),
      model_(options.model, options.loading, monitor) {
  prompt(0, "Hello");
  SamplerOptions& sampler = options_.sampling.sampler;
  sampler = with_model_defaults(sampler, model_.chat_keys(), monitor);
  model_.load(monitor);
  monitor.log(fmt::format(
      "sampling: --temp {} --top-k {} --top-p {} --min-p {} --repeat-penalty {} --seed {}",
      sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p, sampler.repeat_penalty,
      sampler.seed));
}

ChatPrompt Dialogue::prompt(size_t first_turn, const std::string& message) {
  Json messages = Json::array();
  if (system_) messages.push_back(message_of("system", *system_));
  for (const Turn& turn : std::span(turns_).subspan(first_turn)) {
    messages.push_back(message_of("user", turn.message));
    messages.push_back(message_of("assistant", turn.content));
    if (!turn.reasoning.empty()) messages.back()["reasoning_content"] = turn.reasoning;
  }
  messages.push_back(message_of("user", message));
  // A reply can stop within a character.
  return model_.render(messages.dump(-1, ' ', false, Json::error_handler_t::replace),
                       options_.chat_template, true);
}

// Past the last turn, if even the message alone has more.
size_t Dialogue::first_turn_within(int64_t tokens, const std::string& message) {
  size_t low = 0;
  for (size_t high = turns_.size(); low < high;) {
    const size_t middle = (low + high) / 2;
    if (std::ssize(prompt(middle, message).tokens) <= tokens) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

Reply Dialogue::say(const std::string& message) {
  concerning("the message", [&] { check_utf8(message); });
  const int64_t context = model_.context();
  const int64_t count = options_.sampling.count;
  const int64_t reply_room = count < 0 ? context / 4 : std::min(count, context / 4);
  ChatPrompt next = prompt(0, message);
  size_t forgotten = 0;
  if (std::ssize(next.tokens) > context - reply_room) {
    // What is left has to be run again, so this makes room for several turns at once.
    forgotten = first_turn_within(context / 2, message);
    next = prompt(forgotten, message);
  }
  if (forgotten > 0 && std::ssize(next.tokens) <= context) {
    monitor_.warn(concat("the context of ", context, " tokens is nearly full, so the oldest ",
                         forgotten, " of ", turns_.size(),
                         " turns are forgotten; -c sets its size"));
  }
  Reply reply;
  try {
    model_.answer(next, options_.sampling, monitor_, reply);
  } catch (const Cancelled&) {
    if (reply.text.empty()) throw;
    reply.split(next.form);
  }
  turns_.erase(turns_.begin(), turns_.begin() + static_cast<ptrdiff_t>(forgotten));
  turns_.push_back({message, reply.content, reply.reasoning});
  return reply;
}

Reply chat_once(const DialogueOptions& options, Monitor& monitor) {
  if (options.first.prompt.empty() && options.first.file.empty())
    throw UsageError("give a message with --prompt or --file");
  Dialogue dialogue(options, monitor);
  return dialogue.say(dialogue.first_message().value_or(""));
}

}  // namespace tileq
