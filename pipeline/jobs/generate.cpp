#include "pipeline/jobs/generate.h"

#include <fmt/format.h>

#include "base/cancel.h"
#include "models/architecture.h"
#include "models/text/text.h"
#include "pipeline/hub.h"

namespace tileq {
namespace {

void list_prompt(OptionList& list, PromptOptions& text) {
  list.add("-p,--prompt", &text.prompt, "The text");
  list.add("-f,--file", &text.file, "A UTF-8 file with the text").file();
  list_reading(list, text);
}

void list_count(OptionList& list, int64_t& count) {
  list.add("-n,--n-predict", &count, "The most tokens to add; -1 to fill the context")
      .reads("-2", -1)
      .at_least(-1);
}

void list_sampler(OptionList& list, SamplerOptions& sampler) {
  list.add("--temp", &sampler.temperature, "Temperature; 0 takes the likeliest token")
      .between(0, 100);
  list.add("--top-k", &sampler.top_k, "Tokens to sample among; 0 for all")
      .reads("-1", 0)
      .at_least(0);
  list.add("--top-p", &sampler.top_p, "Of those, the likeliest that make up this share")
      .between(0, 1);
  list.add("--min-p", &sampler.min_p, "And only those this likely, beside the likeliest")
      .between(0, 1);
  list.add("--repeat-penalty", &sampler.repeat_penalty, "Above 1, recent tokens become less likely")
      .between(0.01, 100);
  list.add("--repeat-last-n", &sampler.repeat_window, "How many count as recent; -1 for all")
      .reads("-1", kMaxContext)
      .at_least(0);
}

void list_seed(OptionList& list, uint32_t& seed) {
  list.add("-s,--seed", &seed, "The seed for sampling; -1 for a random one")
      .reads("-1", std::random_device{}());
}

// The prompt's last token is always run, for its logits.
int64_t reusable_tokens(std::span<const int32_t> held, std::span<const int32_t> prompt,
                        Extent extent) {
  const int64_t common = std::ranges::mismatch(held, prompt).in1 - held.begin();
  const int64_t kept = std::min({common, std::ssize(prompt) - 1, extent.length});
  return kept < extent.earliest ? 0 : kept;
}

std::string summary(const Generation& result) {
  std::string line = fmt::format("{} tokens in {:.2f} s", result.tokens.size(), result.seconds);
  if (result.reused_tokens > 0)
    line += concat("; reused ", result.reused_tokens, " of the prompt's ", result.prompt_tokens);
  return line + (result.stop == Generation::Stop::kFullContext ? "; the context is full" : "");
}

}  // namespace

std::string prompt_text(const PromptOptions& text, Monitor& monitor) {
  if (text.file.empty())
    return text.escapes.value_or(true) ? expand_escapes(text.prompt) : text.prompt;
  if (!text.prompt.empty()) throw UsageError("--prompt excludes --file");
  return TextInput(text, monitor).whole();
}

void list_options(OptionList& list, EncodingOptions& options) {
  list.add("--no-bos", &options.no_bos, "Add no BOS, even if the model wants one");
  list.add("--no-parse-special", &options.no_parse_special, "Read control tokens as plain text");
}

void list_options(OptionList& list, TokenizeOptions& options) {
  list_model(list, options.model);
  list_prompt(list, options.text);
  list_options(list, options.encoding);
}

void list_options(OptionList& list, SamplingOptions& options) {
  list_count(list, options.count);
  list_sampler(list, options.sampler);
  list_seed(list, options.sampler.seed);
}

void list_options(OptionList& list, GenerateOptions& options) {
  list_model(list, options.model);
  list_prompt(list, options.text);
  list_count(list, options.sampling.count);
  list.add("-c,--ctx-size", &options.context, "The most tokens in all; 0 for the model's own")
      .at_least(0);
  list_micro_batch(list, options.micro_batch);
  list_sampler(list, options.sampling.sampler);
  list.add("--display-prompt,!--no-display-prompt", &options.shows_prompt,
           "Print the prompt first (the default)");
  list_seed(list, options.sampling.sampler.seed);
  list_threads(list, options.run);
  list_loading(list, options.run);
}

std::vector<int32_t> encode_text(const Tokenizer& tokenizer, std::string_view text,
                                 const EncodingOptions& options) {
  return tokenizer.encode(text, {.add_bos = !options.no_bos,
                                 .parse_special = !options.no_parse_special,
                                 .add_eos = !options.no_bos});
}

std::vector<int32_t> tokenize_text(const TokenizeOptions& options, Monitor& monitor) {
  check_options(options);
  const Tokenizer tokenizer(hub_name(options.model)
                                ? open_hub_tokenizer(options.model, monitor).metadata
                                : open_and_warn(options.model, Need::kTokenizer, monitor).metadata);
  return encode_text(tokenizer, prompt_text(options.text, monitor), options.encoding);
}

Prompt::Prompt(const Tokenizer& tokenizer, std::string_view text, int64_t context)
    : tokens(tokenizer.encode(text, {})), is_empty(text.empty()) {
  if (const auto bos = tokenizer.bos(); bos && tokens.empty()) tokens = {*bos};
  if (tokens.empty()) fail("the prompt is empty, and the model has no BOS token to start from");
  if (std::ssize(tokens) > context)
    fail("the prompt has ", tokens.size(), " tokens, but the context is ", context);
}

void generate_tokens(Context& model, std::vector<int32_t>& held, std::span<const int32_t> prompt,
                     const SamplingOptions& options, const Wording& wording, Monitor& monitor,
                     Generation& result) {
  const int64_t context = model.limits().context;
  const int64_t count = options.count < 0 ? context : options.count;
  // The last token is never run, so it needs no place.
  const int64_t total = std::min(count, context - std::ssize(prompt) + 1);
  Sampler sampler(options.sampler);
  if (total < count) result.stop = Generation::Stop::kFullContext;
  result.prompt_tokens = std::ssize(prompt);
  result.reused_tokens = reusable_tokens(held, prompt, model.state().extent(0));
  held.resize(result.reused_tokens);
  std::vector<int32_t> all(prompt.begin(), prompt.end());
  size_t shown = 0;  // A token can end inside a character.
  const Stopwatch watch;
  monitor.advance({Stage::kGenerating, 0, total});
  while (std::ssize(result.tokens) < total) {
    check_cancelled();
    int32_t next = 0;
    const auto input = std::span(all).subspan(held.size());
    model.evaluate(input, std::ssize(held), 1,
                   [&](int64_t /*first*/, std::span<const float> logits) {
                     next = sampler.pick(logits, all);
                   });
    held.insert(held.end(), input.begin(), input.end());
    if (wording.ends(next, result.text)) {
      result.stop = Generation::Stop::kEndOfText;
      break;
    }
    all.push_back(next);
    result.text += wording.spell(next, result.tokens.empty());
    result.tokens.push_back(next);
    const std::string_view pending = std::string_view(result.text).substr(shown);
    const size_t whole = whole_characters(pending);
    if (whole > 0) monitor.output(pending.substr(0, whole));
    shown += whole;
    monitor.advance({Stage::kGenerating, std::ssize(result.tokens), total});
  }
  if (shown < result.text.size()) monitor.output(std::string_view(result.text).substr(shown));
  result.seconds = watch.seconds();
  monitor.finish(Stage::kGenerating);
  monitor.log(summary(result));
  log_activity(model, monitor);
}

Generation continue_prompt(Context& model, const Tokenizer& tokenizer, const Prompt& prompt,
                           const SamplingOptions& options, Monitor& monitor) {
  const Wording plain{
      [&](int32_t id, std::string_view /*text*/) { return tokenizer.ends_text(id); },
      [&](int32_t id, bool is_first) { return tokenizer.decode(id, prompt.is_empty && is_first); }};
  std::vector<int32_t> held;
  Generation result;
  generate_tokens(model, held, prompt.tokens, options, plain, monitor, result);
  return result;
}

Generation generate_text(const GenerateOptions& options, Monitor& monitor) {
  check_options(options);
  const ModelData data = open_to_run(options.model, options.run, monitor);
  const int64_t trained = Hyperparameters::read(data.metadata).context;
  const Tokenizer tokenizer(data.metadata);
  std::string text = prompt_text(options.text, monitor);
  if (!options.text.file.empty() && text.ends_with('\n')) text.pop_back();
  const int64_t room = options.context > 0 ? options.context : trained;
  const Prompt prompt(tokenizer, text, room);

  const int64_t length = std::ssize(prompt.tokens);
  const int64_t count = options.sampling.count;
  const int64_t context = count < 0 ? room : std::min(room, length + count);
  Context model =
      load_model(data, options.run, {std::min(options.micro_batch, length), 1, context}, monitor);
  if (options.shows_prompt) monitor.output(text);
  Generation result = continue_prompt(model, tokenizer, prompt, options.sampling, monitor);
  refuse_changes(data);
  return result;
}

}  // namespace tileq
