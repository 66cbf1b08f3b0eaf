#include "pipeline/text_input.h"

#include <algorithm>
#include <utility>

#include "models/text/text.h"

namespace tileq {

void list_reading(OptionList& list, TextOptions& text) {
  list.add("--strip-cr", &text.strip_cr, "Read CRLF in the file as LF");
  list.add("-e,--escape,!--no-escape", &text.escapes,
           "Expand \\n and the like; the default for a prompt, but not for a file");
}

void list_conversations(OptionList& list, TextOptions& text) {
  list.add("--conversations,!--no-conversations", &text.conversations,
           "The file has a conversation on each line, as JSON; by default its start shows that");
  list_options(list, text.chat_template);
}

TextInput::TextInput(const TextOptions& options, Monitor& monitor)
    : options_(options), monitor_(monitor), file_(options.file) {}

std::string TextInput::start(size_t bytes, bool without_last_newline) {
  std::string text = file_.start(bytes);
  if (options_.strip_cr) {
    text = replace_all(text, "\r\n", "\n");
  } else if (text.find("\r\n") != std::string::npos && !std::exchange(has_warned_, true)) {
    monitor_.warn(options_.file +
                  " has CRLF line ends. They are kept, as llama.cpp keeps them, and give other "
                  "tokens than LF does; --strip-cr removes them");
  }
  if (without_last_newline && text.ends_with('\n')) text.pop_back();
  if (!options_.escapes.value_or(false)) return text;
  text = expand_escapes(text);
  if (!file_.is_within(bytes)) {
    // The cut may have fallen within an escape, or between those of one character.
    constexpr size_t kLongestCutEscape = 3;
    text.erase(whole_characters(std::string_view(text).substr(0, text.size() - kLongestCutEscape)));
  }
  concerning(options_.file + ", with its \\x escapes expanded (see --escape)",
             [&] { check_utf8(text); });
  return text;
}

bool TextInput::has_conversations() {
  if (!has_conversations_) has_conversations_ = options_.conversations;
  if (!has_conversations_) has_conversations_ = holds_conversations(file_, options_.file, monitor_);
  return has_conversations_.value_or(false);
}

// Cutting a text changes its last tokens, so those wanted must agree between two lengths of it.
std::vector<int32_t> TextInput::tokens(const ModelData& model, const Tokenizer& tokenizer,
                                       int64_t context, int64_t chunks, bool parse_special) {
  constexpr size_t kLeastBytes = 1 << 16;
  constexpr size_t kUsualTokenBytes = 5;
  const auto wanted = static_cast<size_t>(context * std::max<int64_t>(chunks, 2));
  if (has_conversations()) {
    const bool is_first = !conversations_;
    Conversations& lines = conversations_ ? *conversations_
                                          : conversations_.emplace(file_, options_.file, model,
                                                                   options_.chat_template);
    std::vector<int32_t> tokens = lines.tokens(tokenizer, chunks > 0 ? wanted : SIZE_MAX);
    if (is_first)
      monitor_.log(concat("rendered ", lines.count(), " conversations of ", options_.file));
    return tokens;
  }
  if (options_.chat_template != TemplateOptions())
    monitor_.warn(options_.file + " is read as plain text, so no chat template is used");
  std::vector<int32_t> before;
  for (size_t bytes = chunks > 0 ? kLeastBytes + kUsualTokenBytes * wanted : SIZE_MAX;;
       bytes *= 2) {
    std::vector<int32_t> tokens =
        tokenizer.encode(start(bytes, true), {.parse_special = parse_special});
    if (file_.is_within(bytes)) return tokens;
    tokens.resize(std::min(tokens.size(), wanted));
    if (tokens.size() == wanted && tokens == before) return tokens;
    before = std::move(tokens);
  }
}

}  // namespace tileq
