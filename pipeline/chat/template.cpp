#include "pipeline/chat/template.h"

#include <fmt/ranges.h>

#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/vocabulary/chat_templates.h"
#include "models/text/text.h"
#include "pipeline/python/sources.h"
#include "pipeline/python/worker.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

ChatTexts choose_templates(const Metadata& keys, const TemplateOptions& options) {
  if (!options.file.empty()) return {{"default", read_text(options.file)}};
  if (options.name.find('{') != std::string::npos) return {{"default", options.name}};
  ChatTexts own = chat_templates_of(keys);
  if (own.empty()) {
    fail(
        "the model has no chat template, so it may be a base model. tileq has no templates of its "
        "own, but --chat-template-file gives it one");
  }
  if (options.name.empty()) return own;
  if (own.contains(options.name)) return {{"default", own[options.name]}};
  std::vector<std::string> names;
  names.reserve(own.size());
  for (const auto& entry : own) names.push_back(entry.first);
  fail(fmt::format("the model has no chat template named '{}', but only {}", options.name,
                   fmt::join(names, ", ")));
}

}  // namespace

void list_options(OptionList& list, TemplateOptions& options) {
  list.add("--chat-template", &options.name,
           "The name of another of the model's templates, or Jinja's source");
  list.add("--chat-template-file", &options.file, "Or a file with that source")
      .file()
      .excludes("--chat-template");
  list.add("--chat-template-kwargs", &options.variables,
           "A JSON object of variables for the template, such as tools");
  list.add("--reasoning", &options.reasoning, "Sets the template's enable_thinking (-rea)")
      .one_of({"on", "off", "auto"});
}

fs::path folder_of(const ModelData& model) {
  const auto found = std::ranges::find(model.files, "config.json", &fs::path::filename);
  return found == model.files.end() ? fs::path() : fs::absolute(*found).parent_path();
}

Metadata with_chat_keys(const Metadata& keys, const fs::path& folder) {
  if (folder.empty()) return keys;
  Metadata all = open_model(folder, Need::kWholeFile).metadata;
  for (const auto& [key, value] : keys.entries()) all.set(key, value);  // They may be overridden.
  return all;
}

ChatTemplate::ChatTemplate(const Metadata& keys, const TemplateOptions& options)
    : templates_(choose_templates(keys, options)),
      tokens_(chat_tokens_of(keys)),
      options_(options) {
  start();
}

ChatTemplate::~ChatTemplate() = default;

void ChatTemplate::start() {
  auto worker = std::make_unique<python::Worker>(python::WorkerKind{
      "the chat template",
      "jinja2>=3.1.6",
      {{"conversation", python::kConversationSource}, {"template", python::kTemplateSource}}});
  Json variables = tokens_;
  if (options_.reasoning != "auto") variables["enable_thinking"] = options_.reasoning == "on";
  try {
    worker->ask(
        {{"templates", templates_}, {"variables", variables}, {"kwargs", options_.variables}});
  } catch (const SystemError&) {
    throw;
  } catch (const Error& error) {
    throw UsageError(concat("--chat-template-kwargs: ", error.what()));
  }
  worker_ = std::move(worker);
}

RenderedChat ChatTemplate::render(std::string_view conversation, bool prompts) {
  if (conversation.size() > kMaxConversationBytes)
    fail("the conversation is above the limit of ", kMaxConversationBytes, " bytes");
  check_utf8(conversation);
  if (!worker_->is_alive()) start();
  const Json answer = worker_->ask({{"conversation", conversation}, {"prompts", prompts}});
  const auto part = [&](const char* name) { return answer.at("form").value(name, ""); };
  return {answer.at("text").get<std::string>(),
          {part("before_reasoning"), part("between"), part("before_content"), part("after")}};
}

}  // namespace tileq
