#include "pipeline/chat/reply.h"

#include <algorithm>

namespace tileq {
namespace {

constexpr SamplerOptions kUsualSampler{
    .temperature = 0.8, .top_k = 40, .top_p = 0.95, .min_p = 0.05};

struct SamplingKey {
  const char* key;  // After "general.sampling.".
  const char* option;
};

constexpr SamplingKey kSamplingKeys[] = {{"temp", "temp"},
                                         {"top_k", "top-k"},
                                         {"top_p", "top-p"},
                                         {"min_p", "min-p"},
                                         {"penalty_repeat", "repeat-penalty"},
                                         {"penalty_last_n", "repeat-last-n"}};

// Through the options, so that a key has the same limits as its flag.
SamplerOptions model_sampler(const Metadata& keys, Monitor& monitor) {
  SamplingOptions result{.sampler = kUsualSampler};
  for (const SamplingKey& each : kSamplingKeys) {
    const std::string key = concat("general.sampling.", each.key);
    const Value* value = keys.find(key);
    if (value == nullptr) continue;
    try {
      if (value->type() == ValueType::kArray) fail("it is a list");
      const auto setting = [&](const auto& scalar) { return concat(each.option, '=', scalar); };
      SamplingOptions changed = result;
      options_of(changed).set(std::vector{std::visit(setting, value->scalar())});
      check_options(changed);
      result = changed;
    } catch (const Error& error) {
      monitor.warn(concat(key, " is passed over: ", error.what()));
    }
  }
  return result.sampler;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \n\r\t";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpaces)));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// Whether `text` started with the mark.
bool drop_mark(std::string_view& text, std::string_view mark) {
  if (mark.empty() || !trimmed(text).starts_with(mark)) return false;
  text = trimmed(trimmed(text).substr(mark.size()));
  return true;
}

// Whether a reply that has come as far as `text` is still reasoning.
bool is_reasoning(std::string_view text, const ReplyForm& form) {
  return !form.between.empty() && trimmed(text).starts_with(form.before_reasoning) &&
         text.find(form.between) == std::string::npos;
}

}  // namespace

void list_options(OptionList& list, ReplyOptions& options) {
  const size_t first = list.options.size();
  list_options(list, options.sampling);
  for (size_t i = first; i < list.options.size(); ++i) {
    Option& option = list.options[i];
    if (!option.has_name("n-predict")) option.shows(option.has_name("seed") ? "-1" : "the model's");
  }
  list_options(list, options.chat_template);
}

SamplerOptions with_model_defaults(SamplerOptions sampler, const Metadata& keys, Monitor& monitor) {
  const SamplerOptions own = model_sampler(keys, monitor);
  const auto fill = [&](auto field) {
    if (sampler.*field == ReplyOptions::kUnset) sampler.*field = own.*field;
  };
  fill(&SamplerOptions::temperature);
  fill(&SamplerOptions::top_k);
  fill(&SamplerOptions::top_p);
  fill(&SamplerOptions::min_p);
  fill(&SamplerOptions::repeat_penalty);
  fill(&SamplerOptions::repeat_window);
  return sampler;
}

void Reply::split(const ReplyForm& form) {
  std::string_view rest = text;
  std::string_view thought;
  if (const size_t at = form.between.empty() ? std::string::npos : text.find(form.between);
      at != std::string::npos) {
    thought = rest.substr(0, at);
    drop_mark(thought, form.before_reasoning);
    rest = trimmed(rest.substr(at + form.between.size()));
  } else if (!drop_mark(rest, form.before_content) && is_reasoning(rest, form)) {
    // It was cut short, unless the model took a prompt's open reasoning for its answer.
    if (drop_mark(rest, form.before_reasoning) || stop != Stop::kEndOfText)
      std::swap(thought, rest);
  }
  reasoning = trimmed(thought);
  content = rest;
}

ControlTokens control_tokens_of(const Metadata& keys) {
  if (keys.find("tokenizer.ggml.token_type") == nullptr) return {};
  const auto texts = keys.texts("tokenizer.ggml.tokens", kMaxVocabulary);
  const auto types = keys.integers("tokenizer.ggml.token_type", kMaxVocabulary);
  ControlTokens controls;
  for (int32_t id = 0; id < std::min(std::ssize(texts), std::ssize(types)); ++id) {
    if (types[id] == kControlToken && !texts[id].empty()) controls[id] = texts[id];
  }
  return controls;
}

Wording reply_wording(const Tokenizer& tokenizer, const ControlTokens& controls,
                      const ReplyForm& form) {
  const auto ends = [&](int32_t id, std::string_view text) {
    const auto control = controls.find(id);
    if (control == controls.end()) return tokenizer.ends_text(id);
    // Some models end their reasoning with a token that otherwise ends a turn.
    if (form.between.find(control->second) != std::string::npos && is_reasoning(text, form))
      return false;
    // Many files do not name the token that ends a turn.
    return form.after.starts_with(control->second) || tokenizer.ends_text(id);
  };
  const auto spell = [&](int32_t id, bool is_first) {
    const auto control = controls.find(id);
    return control == controls.end() ? tokenizer.decode(id, is_first) : control->second;
  };
  return {ends, spell};
}

}  // namespace tileq
