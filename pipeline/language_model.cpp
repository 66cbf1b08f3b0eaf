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
  list.add("-c,--ctx-size", &options.context, "The most tokens in one call").at_least(0);
  list_micro_batch(list, options.micro_batch);
  list_threads(list, options.run);
  list_loading(list, options.run);
}

LanguageModel::LanguageModel(std::string path, const ModelOptions& options, Monitor& monitor)
    : path_(std::move(path)),
      options_(options),
      data_(open_checking_options(path_, options, monitor)),
      tokenizer_(data_.metadata) {}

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
  Context& model = loaded(monitor);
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
  Generation result = continue_prompt(loaded(monitor), tokenizer_, start, options, monitor);
  if (options_.run.no_repack) refuse_changes(data_);
  return result;
}

int64_t LanguageModel::context() const {
  if (options_.context > 0) return options_.context;
  return std::min(kUsualContext, Hyperparameters::read(data_.metadata).context);
}

Context& LanguageModel::loaded(Monitor& monitor) {
  // Reading a mapped file that has been cut short would end the process.
  if (!loaded_ || options_.run.no_repack) refuse_changes(data_);
  if (loaded_) return *loaded_;
  refuse_damage(data_, path_, options_.run);
  const int64_t batch = options_.micro_batch;
  return loaded_.emplace(load_model(data_, options_.run, {batch, batch, context()}, monitor));
}

}  // namespace tileq
