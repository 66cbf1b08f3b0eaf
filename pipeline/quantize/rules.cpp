#include "pipeline/quantize/rules.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/ranges.h>
#include <pcre2.h>

#include <array>
#include <cctype>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/letters.h"
#include "models/mix.h"
#include "models/text/text.h"

namespace tileq {
namespace {

PCRE2_SPTR pcre2_text(const std::string& text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// ik_llama.cpp minds the case: q4_K, but iq4_k.
std::string peer_name(const Format& format) {
  const std::string name = to_lower(format.name);
  return name.starts_with('q') ? replace_all(name, "_k", "_K") : name;
}

}  // namespace

struct Rule::Pattern {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code;
};

Rule::Rule(const std::string& text) : text_(text) {
  concerning("the rule " + text, [&] {
    const size_t equals = text.rfind('=');
    if (equals == 0 || equals == std::string::npos) fail("it must be PATTERN=TYPE");
    const std::string type = text.substr(equals + 1);
    if (to_lower(type) != "copy") format_ = &target_named(type);
    int error = 0;
    PCRE2_SIZE offset = 0;
    pattern_ = std::make_shared<Pattern>(
        Pattern{{pcre2_compile(pcre2_text(text), equals, PCRE2_CASELESS, &error, &offset, nullptr),
                 pcre2_code_free}});
    if (!pattern_->code) fail(pcre2_message(error), " at character ", offset);
  });
}

bool Rule::matches(const std::string& name) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result =
      pcre2_match(pattern_->code.get(), pcre2_text(name), name.size(), 0, 0, match.get(), nullptr);
  if (result < PCRE2_ERROR_NOMATCH)
    fail("the rule ", text_, ": ", pcre2_message(result), " on ", name);
  return result != PCRE2_ERROR_NOMATCH;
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
