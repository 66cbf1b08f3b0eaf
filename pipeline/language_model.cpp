#include "pipeline/language_model.h"

#include "base/cancel.h"
#include "models/architecture.h"

namespace tileq {
namespace {

ModelData open_checking_options(const std::string& path, const ModelOptions& options,
                                Monitor& monitor) {
  check_options(options);
  return open_unchecked(path, options.run, monitor);
}

}  // namespace

void list_options(OptionList& list, ModelOptions& options) {
  list.add("-c,--ctx-size", &options.context,
           "The most tokens in all; 0 for the model's own, up to 4096")
      .at_least(0);
  list_micro_batch(list, options.micro_batch);
  list_threads(list, options.run);
  list_loading(list, options.run);
}

LanguageModel::LanguageModel(std::string path, const ModelOptions& options, Monitor& monitor)
    : path_(std::move(path)),
      options_(options),
      data_(open_checking_options(path_, options, monitor)),
      tokenizer_(data_.metadata),
      folder_(folder_of(data_)) {}

std::string LanguageModel::detokenize(std::span<const int32_t> tokens) const {
  std::string text;
  bool starts_text = true;
  for (const int32_t token : tokens) {
    if (token < 0 || token >= tokenizer_.size())
      fail("token ", token, " is outside the vocabulary of ", tokenizer_.size());
    text += tokenizer_.decode(token, starts_text);
    starts_text = starts_text && tokenizer_.decode(token).empty();
  }
  return text;
}

std::vector<float> LanguageModel::logits(std::span<const int32_t> tokens, int64_t outputs,
                                         Monitor& monitor) {
  if (outputs < 1 || outputs > std::ssize(tokens))
    throw UsageError(concat(tokens.size(), " tokens cannot give ", outputs, " rows of logits"));
  if (std::ssize(tokens) > context())
    fail("there are ", tokens.size(), " tokens, but the context is ", context());
  Context& model = load(monitor);
  held_.clear();
  std::vector<float> result;
  result.reserve(outputs * model.vocabulary());
  model.evaluate(tokens, 0, outputs, [&](int64_t /*first*/, std::span<const float> rows) {
    check_cancelled();
    result.insert(result.end(), rows.begin(), rows.end());
  });
  if (options_.run.no_repack) refuse_changes(data_);
  return result;
}

Generation LanguageModel::generate(std::string_view prompt, const SamplingOptions& options,
                                   Monitor& monitor) {
  check_options(options);
  const Prompt start(tokenizer_, prompt, context());
  held_.clear();
  Generation result = continue_prompt(load(monitor), tokenizer_, start, options, monitor);
  if (options_.run.no_repack) refuse_changes(data_);
  return result;
}

ChatPrompt LanguageModel::render(std::string_view conversation, const TemplateOptions& options,
                                 bool prompts) {
  check_options(options);
  if (!template_ || options != template_options_) {
    template_ = std::make_unique<ChatTemplate>(chat_keys(), options);
    template_options_ = options;
  }
  RenderedChat rendered = template_->render(conversation, prompts);
  std::vector<int32_t> tokens = tokenizer_.encode(rendered.text, {.add_bos = false});
  return {std::move(rendered.text), std::move(tokens), std::move(rendered.form)};
}

Reply LanguageModel::chat(std::string_view conversation, const ReplyOptions& options,
                          Monitor& monitor) {
  check_options(options);
  const ChatPrompt prompt = render(conversation, options.chat_template, true);
  const SamplerOptions sampler =
      with_model_defaults(options.sampling.sampler, chat_keys(), monitor);
  Reply reply;
  answer(prompt, {options.sampling.count, sampler}, monitor, reply);
  return reply;
}

void LanguageModel::answer(const ChatPrompt& prompt, SamplingOptions options, Monitor& monitor,
                           Reply& reply) {
  if (prompt.tokens.empty()) fail("the chat template gives no text for this conversation");
  if (std::ssize(prompt.tokens) > context()) {
    fail("the conversation has ", prompt.tokens.size(), " tokens, but the context is ", context(),
         "; --ctx-size sets it");
  }
  if (controls_.empty()) controls_ = control_tokens_of(data_.metadata);
  options.sampler.seed += static_cast<uint32_t>(prompt.tokens.size());
  generate_tokens(load(monitor), held_, prompt.tokens, options,
                  reply_wording(tokenizer_, controls_, prompt.form), monitor, reply);
  if (options_.run.no_repack) refuse_changes(data_);
  reply.split(prompt.form);
}

const Metadata& LanguageModel::chat_keys() {
  return chat_keys_ ? *chat_keys_ : chat_keys_.emplace(with_chat_keys(data_.metadata, folder_));
}

int64_t LanguageModel::context() const {
  if (options_.context > 0) return options_.context;
  return std::min(kUsualContext, Hyperparameters::read(data_.metadata).context);
}

Context& LanguageModel::load(Monitor& monitor) {
  // Reading a mapped file that has been cut short would end the process.
  if (!loaded_ || options_.run.no_repack) refuse_changes(data_);
  if (loaded_) return *loaded_;
  refuse_damage(data_, path_, options_.run);
  const int64_t batch = options_.micro_batch;
  return loaded_.emplace(load_model(data_, options_.run, {batch, batch, context()}, monitor));
}

}  // namespace tileq
