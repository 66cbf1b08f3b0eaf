#include "pipeline/quantize/pasted.h"

#include <algorithm>
#include <sstream>

#include "base/letters.h"
#include "models/mix.h"
#include "models/text/text.h"
#include "pipeline/quantize/shell_words.h"

namespace tileq {
namespace {

// What editors and web pages put in, and what it stands for.
constexpr std::pair<std::string_view, std::string_view> kLookalikes[] = {
    {"\uFEFF", ""},   {"\r\n", "\n"},   {"\r", "\n"},    {"\u00A0", " "}, {"\u200B", ""},
    {"\u201C", "\""}, {"\u201D", "\""}, {"\u2018", "'"}, {"\u2019", "'"}};

// Without Markdown: the marks of a quotation and, if there are fenced blocks, all else.
std::string code_in(std::string text) {
  for (const auto& [mark, plain] : kLookalikes) text = replace_all(text, mark, plain);
  std::istringstream lines(text);
  std::string all;
  std::string fenced;
  bool is_fenced = false;
  for (std::string line; std::getline(lines, line);) {
    const size_t start = std::min(line.find_first_not_of("> \t"), line.size());
    line.replace(0, start, start > 0 ? " " : "");
    if (line.starts_with("```") || line.starts_with(" ```")) {
      is_fenced = !is_fenced;
      line.clear();
    }
    all += line + '\n';
    fenced += is_fenced ? line + '\n' : "\n";  // Messages give the numbers of lines.
  }
  return fenced.find('=') == std::string::npos ? all : fenced;
}

// Plain rules have no quote, flag or continued line outside their comments.
bool is_script(const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    line = concat(' ', line.substr(0, line.find('#')));
    if (line.find_first_of("\"'") != std::string::npos || line.find(" --") != std::string::npos ||
        line.ends_with('\\')) {
      return true;
    }
  }
  return false;
}

const std::string& known_text(const ShellWord& word) {
  if (!word.unknown.empty()) {
    fail("the rules depend on ", word.unknown,
         ", which tileq cannot know, since it runs nothing; give the rules themselves");
  }
  return word.text;
}

bool holds_rules(const ShellWord& word) { return word.text.find('=') != std::string::npos; }

// Returns whether the command has rules.
bool add_flags_of(const std::vector<ShellWord>& words, PastedRecipe& recipe) {
  bool has_rules = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& text = words[i].text;
    if (!text.starts_with("--")) continue;
    const size_t equals = text.find('=');
    const std::string flag = text.substr(0, equals);
    ShellWord value;
    if (equals != std::string::npos) {
      value = {text.substr(equals + 1), words[i].unknown};
    } else if (i + 1 < words.size() && !words[i + 1].text.starts_with("--")) {
      value = words[i + 1];
    }
    if (flag == "--tensor-type-file")
      fail("the rules are in the file ", value.text, "; give that to --tensor-type-file");
    if (flag == "--custom-q" || flag == "--tensor-type") {
      recipe.rules += known_text(value) + '\n';
      has_rules = true;
    } else {
      recipe.flags[flag] = flag.ends_with("-type") ? known_text(value) : value.text;
    }
  }
  return has_rules;
}

bool runs_quantize(const std::vector<ShellWord>& words) {
  return std::ranges::any_of(words, [](const ShellWord& word) {
    return word.text.ends_with("quantize") || word.text.ends_with("quantize.exe");
  });
}

// A number at the end is that of the threads.
std::string preset_in(const std::vector<ShellWord>& words) {
  for (size_t i = words.size() - 1; i > 0 && !words[i - 1].text.starts_with("--"); --i) {
    if (words[i].text.find_first_not_of("0123456789") == std::string::npos) continue;
    if (const auto preset = find_preset(words[i].text)) return std::string(preset->name);
  }
  return "";
}

// Without a flag to say which words are rules, they are those that have an =.
std::string loose_rules(const ShellScript& script) {
  std::string rules;
  int blocks = 0;
  for (const auto& [name, value] : script.unread) {
    if (holds_rules(value)) {
      ++blocks;
      rules += known_text(value) + '\n';
    } else if (find_format(value.text) != nullptr && name == to_lower(name)) {
      fail("'", name, '=', value.text, "' could be a rule or a variable; put it in quotes");
    }
  }
  if (blocks > 1) fail("the script holds ", blocks, " recipes; give one of them");
  for (const auto& words : script.commands) {
    for (const ShellWord& word : words) {
      if (holds_rules(word) && !word.text.starts_with("--")) rules += known_text(word) + '\n';
    }
  }
  return rules;
}

}  // namespace

PastedRecipe read_pasted(std::string_view text) {
  const std::string code = code_in(std::string(text));
  if (!is_script(code)) return {code};
  const ShellScript script = read_shell_words(code);
  PastedRecipe recipe;
  int commands = 0;
  for (const auto& words : script.commands) {
    const bool is_quantize = runs_quantize(words);
    // The lines of an array, or of a command cut out of its script, start with a flag.
    if (words.empty() || !(is_quantize || words[0].text.starts_with("--"))) continue;
    if (add_flags_of(words, recipe) && is_quantize) ++commands;
    if (is_quantize) recipe.preset = preset_in(words);
  }
  if (commands > 1) fail("the script holds ", commands, " recipes; give one of them");
  if (recipe.rules.empty()) recipe.rules = loose_rules(script);
  const auto is_type = [](const auto& flag) { return flag.first.ends_with("-type"); };
  if (recipe.rules.empty() && std::ranges::none_of(recipe.flags, is_type))
    fail("the script holds no rule of the form PATTERN=TYPE");
  return recipe;
}

}  // namespace tileq
