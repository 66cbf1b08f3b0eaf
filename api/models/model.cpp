#include "api/models/job.h"
#include "pipeline/language_model.h"
#include "pipeline/python/worker.h"

using namespace tileq;
using namespace tileq::api;

struct tileq_model : LanguageModel {  // NOLINT(readability-identifier-naming): it is C's name.
  using LanguageModel::LanguageModel;

  std::atomic<bool> is_busy = false;
};

namespace {

using Results = tileq_job::Results;

struct RenderOptions {
  TemplateOptions chat_template;
  bool prompts = false;
};

void list_options(OptionList& list, RenderOptions& options) {
  list_options(list, options.chat_template);
  list.add("--add-generation-prompt", &options.prompts, "");
}

template <class T>
std::span<const T> span_of(const T* values, int64_t count, const char* name) {
  if (count < 0) fail("the length of `", name, "` is ", count);
  return {count == 0 ? values : given(values, name), static_cast<size_t>(count)};
}

std::string_view text_of(const char* text, int64_t bytes, const char* name) {
  const auto span = span_of(text, bytes, name);
  return {span.data(), span.size()};
}

}  // namespace

tileq_status tileq_model_open(tileq_job* job, const char* path, const char* const* options,
                              tileq_model** model) {
  if (model != nullptr) *model = nullptr;
  return run_in(job, [&](Results& results) {
    given(model, "the place for the handle");
    auto opened =
        std::make_unique<tileq_model>(given(path, "path"), parsed<ModelOptions>(options), *job);
    const Tokenizer& tokenizer = opened->tokenizer();
    results.record = {{"architecture", opened->metadata().text("general.architecture", "")},
                      {"vocabulary", tokenizer.size()}};
    if (const auto bos = tokenizer.bos()) results.record["bos"] = *bos;
    *model = opened.release();
  });
}

void tileq_model_free(tileq_model* model) { delete model; }

tileq_status tileq_model_tokenize(tileq_job* job, const tileq_model* model, const char* text,
                                  int64_t bytes, const char* const* options, const int32_t** tokens,
                                  int64_t* count) {
  return run_in(job, [&](Results& results) {
    results.tokens = encode_text(given(model, "model")->tokenizer(), text_of(text, bytes, "text"),
                                 parsed<EncodingOptions>(options));
    *given(count, "count") = std::ssize(results.tokens);
    *given(tokens, "tokens") = results.tokens.data();
  });
}

tileq_status tileq_model_detokenize(tileq_job* job, const tileq_model* model, const int32_t* tokens,
                                    int64_t count, const char** text, int64_t* bytes) {
  const tileq_status status = run_in(job, [&](Results& results) {
    results.record["text"] = given(model, "model")->detokenize(span_of(tokens, count, "tokens"));
  });
  return status == TILEQ_OK ? tileq_job_text(job, "/text", text, bytes) : status;
}

tileq_status tileq_model_logits(tileq_job* job, tileq_model* model, const int32_t* tokens,
                                int64_t count, int64_t outputs, const float** logits,
                                int64_t* columns) {
  return run_in(job, [&](Results& results) {
    const Claim claim(given(model, "model")->is_busy, "model");
    given(logits, "logits");
    given(columns, "columns");
    results.logits = model->logits(span_of(tokens, count, "tokens"), outputs, *job);
    *logits = results.logits.data();
    *columns = std::ssize(results.logits) / outputs;
  });
}

tileq_status tileq_model_generate(tileq_job* job, tileq_model* model, const char* prompt,
                                  int64_t bytes, const char* const* options) {
  return run_in(job, [&](Results& results) {
    const Claim claim(given(model, "model")->is_busy, "model");
    results.record = record_of(
        model->generate(text_of(prompt, bytes, "prompt"), parsed<SamplingOptions>(options), *job));
  });
}

tileq_status tileq_model_chat(tileq_job* job, tileq_model* model, const char* conversation,
                              int64_t bytes, const char* const* options) {
  return run_in(job, [&](Results& results) {
    const Claim claim(given(model, "model")->is_busy, "model");
    results.record = record_of(model->chat(text_of(conversation, bytes, "conversation"),
                                           parsed<ReplyOptions>(options), *job));
  });
}

tileq_status tileq_model_render_chat(tileq_job* job, tileq_model* model, const char* conversation,
                                     int64_t bytes, const char* const* options) {
  return run_in(job, [&](Results& results) {
    const Claim claim(given(model, "model")->is_busy, "model");
    const auto wanted = parsed<RenderOptions>(options);
    const ChatPrompt prompt = model->render(text_of(conversation, bytes, "conversation"),
                                            wanted.chat_template, wanted.prompts);
    results.record = {{"text", prompt.text}, {"tokens", prompt.tokens}};
  });
}

tileq_status tileq_set_python(const char* path) {
  return guarded([&] { python::set_interpreter(path == nullptr ? "" : path); });
}
