#include "pipeline/chat/conversations.h"

#include <regex>

#include "base/letters.h"

namespace tileq {
namespace {

constexpr size_t kFirstBytes = 1 << 16;
constexpr std::string_view kBlanks = " \t\r\n";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// A speaker alone does not show one, since mail has a "from" too. The runs of spaces are bounded
// because std::regex recurses on them.
bool has_conversation_keys(std::string_view text) {
  const auto has = [&](const char* pattern) {
    return std::regex_search(text.begin(), text.end(), std::regex(pattern));
  };
  return has(R"re((^|"(messages|conversations?|prompt)" ?:)\s{0,40}\[\s{0,40}\{)re") &&
         has(R"re("(role|from)" ?:)re");
}

// An object or a list that ends on this line, or goes on past all that we have seen.
bool is_json_line(std::string_view line, bool is_cut) {
  if (!line.starts_with('{') && !line.starts_with('[')) return false;
  const char last = line[line.find_last_not_of(kBlanks)];
  return is_cut ? line[0] == '{' : last == (line[0] == '{' ? '}' : ']');
}

ChatTemplate template_for(const std::string& name, const ModelData& model,
                          const TemplateOptions& options) {
  return concerning(name + " holds conversations (--no-conversations reads it as plain text)", [&] {
    return ChatTemplate(with_chat_keys(model.metadata, folder_of(model)), options);
  });
}

}  // namespace

bool holds_conversations(TextFile& file, const std::string& name, Monitor& monitor) {
  std::string start = file.start(kFirstBytes);
  start.erase(0, start.find_first_not_of(kBlanks));
  const std::string first = start.substr(0, start.find('\n'));
  const bool is_cut = first.size() == start.size() && !file.is_within(kFirstBytes);
  const std::string ending = to_lower(std::filesystem::path(name).extension().string());
  const bool is_named = ending == ".jsonl" || ending == ".ndjson";
  if (is_named ? has_conversation_keys(start)
               : is_json_line(first, is_cut) && has_conversation_keys(first)) {
    return true;
  }
  if (is_named) {
    monitor.warn(name + " has no lists of messages, so it is read as plain text");
  } else if (ending == ".json" && has_conversation_keys(start)) {
    monitor.warn(name +
                 " is read as plain text. Conversations must stand one to a line, as "
                 "`jq -c '.[]'` writes them");
  }
  return false;
}

Conversations::Conversations(TextFile& file, std::string name, const ModelData& model,
                             const TemplateOptions& options)
    : file_(file), name_(std::move(name)), template_(template_for(name_, model, options)) {}

std::optional<std::string> Conversations::next_line() {
  size_t end = text_.find('\n', offset_);
  while (end == std::string::npos && (asked_bytes_ == 0 || !file_.is_within(asked_bytes_)) &&
         text_.size() - offset_ <= kMaxConversationBytes) {
    asked_bytes_ = std::max(kFirstBytes, 2 * asked_bytes_);
    text_ = file_.start(asked_bytes_);
    end = text_.find('\n', offset_);
  }
  if (offset_ == text_.size()) return {};
  std::string line = text_.substr(offset_, end - offset_);
  offset_ = std::min(text_.size(), offset_ + line.size() + 1);
  ++line_;
  // Files that were joined keep their marks.
  if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
  return line;
}

bool Conversations::render_next() {
  while (const std::optional<std::string> line = next_line()) {
    if (line->find_first_not_of(kBlanks) == std::string::npos) continue;
    const std::string_view conversation = *line;
    rendered_.push_back(concerning(concat(name_, ", line ", line_),
                                   [&] { return template_.render(conversation, false).text; }));
    return true;
  }
  return false;
}

std::vector<int32_t> Conversations::tokens(const Tokenizer& tokenizer, size_t wanted) {
  std::vector<int32_t> all;
  for (size_t i = 0; all.size() < wanted && (i < rendered_.size() || render_next()); ++i) {
    const std::vector<int32_t> own = tokenizer.encode(rendered_[i], {.add_bos = false});
    all.insert(all.end(), own.begin(), own.end());
  }
  all.resize(std::min(all.size(), wanted));
  return all;
}

}  // namespace tileq
