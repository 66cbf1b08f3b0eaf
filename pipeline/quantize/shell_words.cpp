#include "pipeline/quantize/shell_words.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/letters.h"
#include "models/text/text.h"

namespace tileq {
namespace {

bool is_in_shell_name(char c) { return std::isalnum(static_cast<uint8_t>(c)) != 0 || c == '_'; }

std::string_view leading_name(std::string_view text) {
  return text.substr(0, std::ranges::find_if_not(text, is_in_shell_name) - text.begin());
}

// The variable that a command only tidies, as `echo "$x" | grep -v '^#' | tr '\n' ,` does.
std::optional<std::string> tidied_variable(std::string_view command) {
  constexpr std::string_view kTidyingWords =
      "echo printf grep sed tr paste v E e r z Ez rz vE Ev s sd d g n space blank";
  std::optional<std::string> variable;
  for (size_t at = 0; at < command.size();) {
    const std::string_view word = leading_name(command.substr(at));
    const std::string_view before = command.substr(0, at);
    at += std::max<size_t>(word.size(), 1);
    if (word.empty()) continue;
    if (!variable && (before.ends_with('$') || before.ends_with("${"))) {
      variable = word;
    } else if (!is_listed(kTidyingWords, word)) {
      return {};
    }
  }
  return variable;
}

class ShellReader {
 public:
  explicit ShellReader(std::string_view text) : text_(text) {}

  ShellScript read() {
    script_.commands.emplace_back();
    while (at_ < text_.size()) {
      if (take("\\\n") || take(" ") || take("\t") || take("(")) continue;
      if (text_[at_] == '#') {
        skip_line();
      } else if (take("\n") || take(";") || take("|") || take("&") || take(")")) {
        script_.commands.emplace_back();
      } else if (!script_.commands.back().empty() || !read_assignment()) {
        ShellWord word = read_word();
        if (word.text == "export" || word.text == "local" || word.text == " ") continue;
        script_.commands.back().push_back(std::move(word));
      }
    }
    for (Assignment& each : assignments_) {
      if (!each.is_read) script_.unread.emplace_back(each.name, std::move(each.value));
    }
    return std::move(script_);
  }

 private:
  struct Assignment {
    std::string name;
    ShellWord value;
    bool is_read = false;
  };

  bool take(std::string_view start) {
    const bool is_there = text_.substr(at_).starts_with(start);
    if (is_there) at_ += start.size();
    return is_there;
  }

  void skip_line() { at_ = std::min(text_.find('\n', at_), text_.size()); }

  [[noreturn]] void refuse_open(std::string_view mark, size_t start) const {
    fail("the ", mark, " in line ", 1 + std::ranges::count(text_.substr(0, start), '\n'),
         " is never closed; is a part of the recipe missing?");
  }

  bool read_assignment() {
    const size_t start = at_;
    const std::string name(leading_name(text_.substr(at_)));
    at_ += name.size();
    const bool appends = take("+");
    if (name.empty() || !take("=")) {
      at_ = start;
      return false;
    }
    if (take("(")) return true;  // The words of an array are read as a command's.
    ShellWord value;
    if (appends && latest_.contains(name)) add_variable(name, value);
    value = read_word(std::move(value));
    latest_[name] = assignments_.size();
    assignments_.push_back({name, std::move(value)});
    return true;
  }

  // Brackets within a word are taken for a pattern's, though a shell would want them quoted.
  ShellWord read_word(ShellWord word = {}) {
    for (int depth = 0; at_ < text_.size();) {
      const char c = text_[at_];
      const std::string_view ends = depth > 0 ? " \t\n" : " \t\n;|&)";
      if (ends.find(c) != std::string_view::npos) break;
      if (c == '\'') {
        word.text += read_until("'");
      } else if (c == '"') {
        read_double_quoted(word);
      } else if (c == '\\') {
        read_escape(" \"'$`\\()|*?[]{};&", word);
      } else if (!read_expansion(word)) {
        depth += c == '(' ? 1 : c == ')' ? -1 : 0;
        word.text += text_[at_++];
      }
    }
    return word;
  }

  // From an opening mark to the next of its kind.
  std::string_view read_until(std::string_view mark) {
    const size_t start = at_;
    const size_t end = text_.find(mark, start + 1);
    if (end == std::string_view::npos) refuse_open(mark, start);
    at_ = end + 1;
    return text_.substr(start + 1, end - start - 1);
  }

  // Before any other character, the backslash is a pattern's, and stays.
  void read_escape(std::string_view special, ShellWord& word) {
    if (take("\\\n")) return;
    if (at_ + 1 < text_.size() && special.find(text_[at_ + 1]) != std::string_view::npos) ++at_;
    word.text += text_[at_++];
  }

  void read_double_quoted(ShellWord& word) {
    const size_t start = at_++;
    while (!take("\"")) {
      if (at_ == text_.size()) refuse_open("\"", start);
      if (take("\n#") || take("\n #")) {
        skip_line();  // The script drops it, with any quote or $ that it has.
      } else if (text_[at_] == '\\') {
        read_escape("\"$`\\", word);
      } else if (!read_expansion(word)) {
        word.text += text_[at_++];
      }
    }
  }

  bool read_expansion(ShellWord& word) {
    const size_t start = at_;
    if (text_[at_] == '`') {
      add_output(read_until("`"), word);
    } else if (take("$(")) {
      for (int depth = 1; depth > 0; ++at_) {
        if (at_ == text_.size()) refuse_open("$(", start);
        depth += text_[at_] == '(' ? 1 : text_[at_] == ')' ? -1 : 0;
      }
      add_output(text_.substr(start + 2, at_ - start - 3), word);
    } else if (text_.substr(at_).starts_with("${")) {
      ++at_;
      add_variable(std::string(read_until("}")), word);
    } else if (text_[at_] == '$' && !leading_name(text_.substr(at_ + 1)).empty()) {
      const std::string name(leading_name(text_.substr(at_ + 1)));
      at_ += 1 + name.size();
      add_variable(name, word);
    }
    return at_ > start;
  }

  void add_output(std::string_view command, ShellWord& word) {
    if (const auto name = tidied_variable(command)) return add_variable(*name, word);
    word.unknown = "the output of a command";
  }

  void add_variable(const std::string& name, ShellWord& word) {
    constexpr size_t kMostBytes = 1 << 26;  // Variables that repeat each other grow without bound.
    const auto found = latest_.find(name);
    if (found == latest_.end()) {
      word.unknown = concat("the variable $", name);
      return;
    }
    Assignment& assignment = assignments_[found->second];
    assignment.is_read = true;
    expanded_bytes_ += assignment.value.text.size();
    if (expanded_bytes_ > kMostBytes) fail("the script's variables are too long for a recipe");
    word.text += assignment.value.text;
    if (word.unknown.empty()) word.unknown = assignment.value.unknown;
  }

  std::string_view text_;
  size_t at_ = 0;
  size_t expanded_bytes_ = 0;
  ShellScript script_;
  std::vector<Assignment> assignments_;
  std::map<std::string, size_t> latest_;  // Places in assignments_, by name.
};

}  // namespace

ShellScript read_shell_words(std::string_view text) { return ShellReader(text).read(); }

std::string as_shell_words(const std::vector<std::string>& words) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<uint8_t>(c)) != 0 ||
           std::string_view("-_.,/:=@+").find(c) != std::string_view::npos;
  };
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty()) line += ' ';
    line += !word.empty() && std::ranges::all_of(word, is_plain)
                ? word
                : concat('\'', replace_all(word, "'", "'\\''"), '\'');
  }
  return line;
}

}  // namespace tileq
