#include "pipeline/quantize/rules.h"

#include <fmt/ranges.h>

#include <cctype>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/letters.h"
#include "models/mix.h"
#include "models/text/text.h"

namespace tileq {
namespace {

// ik_llama.cpp minds the case: q4_K, but iq4_k.
std::string peer_name(const Format& format) {
  const std::string name = to_lower(format.name);
  return name.starts_with('q') ? replace_all(name, "_k", "_K") : name;
}

NamePattern pattern_of_rule(const std::string& text) {
  const size_t equals = text.rfind('=');
  if (equals == 0 || equals == std::string::npos) fail("it must be PATTERN=TYPE");
  return NamePattern(text.substr(0, equals));
}

}  // namespace

Rule::Rule(const std::string& text)
    : text_(text), pattern_(concerning("the rule " + text, [&] { return pattern_of_rule(text); })) {
  const std::string type = text.substr(text.rfind('=') + 1);
  if (to_lower(type) != "copy")
    concerning("the rule " + text, [&] { format_ = &target_named(type); });
}

bool Rule::matches(const std::string& name) const {
  return concerning("the rule " + text_, [&] { return pattern_.matches(name); });
}

std::vector<Rule> parse_rules(std::string_view text) {
  std::vector<Rule> rules;
  std::string rule;
  bool in_comment = false;
  bool in_braces = false;
  for (const char c : concat(text, '\n')) {
    in_comment = (in_comment || c == '#') && c != '\n' && c != '\r';
    in_braces = (in_braces || c == '{') && c != '}';
    if (!in_comment && std::isspace(static_cast<uint8_t>(c)) == 0 && (c != ',' || in_braces)) {
      rule += c;
    } else if (!rule.empty()) {
      rules.emplace_back(std::exchange(rule, {}));
    }
  }
  return rules;
}

std::string rules_text(const std::map<std::string, const Format*>& types) {
  const auto escaped = [](const std::string& name) { return replace_all(name, ".", "\\."); };
  std::vector<std::string> rules;
  std::map<std::string, std::set<int>> layers_by_ending;
  for (const auto& [name, format] : types) {
    const size_t dot = name.starts_with("blk.") ? name.find('.', 4) : 0;
    const std::string ending = concat(escaped(name.substr(dot)), "$=", peer_name(*format));
    if (dot == 0) {
      rules.push_back(concat('^', ending));
    } else {
      layers_by_ending[ending].insert(std::stoi(name.substr(4)));
    }
  }
  for (const auto& [ending, layers] : layers_by_ending) {
    rules.push_back(fmt::format("^blk\\.({}){}", fmt::join(layers, "|"), ending));
  }
  return fmt::format("{}", fmt::join(rules, ","));
}

}  // namespace tileq
