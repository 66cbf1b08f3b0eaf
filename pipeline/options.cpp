#include "pipeline/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <sstream>

#include "base/letters.h"
#include "ggml/graph.h"
#include "pipeline/file_names.h"

namespace tileq {
namespace {

std::string plain_name(const std::string& name) {
  std::string plain = to_lower(name.substr(std::min(name.find_first_not_of("!-"), name.size())));
  std::ranges::replace(plain, '_', '-');
  return plain;
}

// The one of its names that is `name`, as the option spells it. Empty if there is none.
std::string spelling(const Option& option, const std::string& name) {
  std::istringstream names(option.names);
  for (std::string each; std::getline(names, each, ',');) {
    if (plain_name(each) == plain_name(name)) return each;
  }
  return "";
}

// Its first long name, for messages.
std::string title(const Option& option) {
  const size_t first = option.names.find("--");
  if (first == std::string::npos) return option.names;
  return option.names.substr(first, option.names.find(',', first) - first);
}

size_t place_of(const OptionList& list, const std::string& name) {
  const auto found =
      std::ranges::find_if(list.options, [&](const Option& each) { return each.has_name(name); });
  if (found == list.options.end()) throw UsageError("the option '" + name + "' is unknown");
  return found - list.options.begin();
}

template <class Number>
Number number_in(const Option& option, const std::string& text) {
  if (const auto found = option.synonyms.find(text); found != option.synonyms.end())
    return static_cast<Number>(found->second);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string suffix = to_lower(text.substr(end - text.data()));
  if (suffix.starts_with(' ')) suffix.erase(0, 1);
  if (error == std::errc() && suffix.empty()) return number;
  const auto suffixes = size_suffixes();
  if (error != std::errc() || !option.is_size || !suffixes.contains(suffix))
    fail("'", text, "' is not a number that it can take");
  return static_cast<Number>(number * suffixes.at(suffix));
}

struct Setter {
  const Option& option;
  std::optional<std::string> value;
  bool is_opposite;

  const std::string& text() const {
    if (!value) fail("it needs a value");
    return *value;
  }
  bool flag() const {
    const std::string word = to_lower(value.value_or("true"));
    if (!is_listed("true false 1 0", word)) fail("it is true or false, not '", word, "'");
    return (word == "true" || word == "1") != is_opposite;
  }

  void operator()(bool* field) const { *field = flag(); }
  void operator()(std::optional<bool>* field) const { *field = flag(); }
  void operator()(std::vector<std::string>* field) const { field->push_back(text()); }
  void operator()(std::string* field) const {
    if (option.is_file && text().empty()) fail("the name is empty");
    *field = option.choices.empty() ? text() : to_lower(text());
  }
  template <class Number>
  void operator()(Number* field) const {
    *field = number_in<Number>(option, text());
  }
};

template <class T>
void check_value(const Option& option, const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    if (!option.choices.empty() && std::ranges::count(option.choices, value) == 0) {
      throw UsageError(fmt::format("{}: '{}' is not one of {}", title(option), value,
                                   fmt::join(option.choices, ", ")));
    }
  } else if constexpr (std::is_arithmetic_v<T>) {
    const auto number = static_cast<double>(value);
    if (option.range && !(number >= option.range->least && number <= option.range->most)) {
      throw UsageError(fmt::format("{}: it must be from {:.10g} to {:.10g}, not {}", title(option),
                                   option.range->least, option.range->most, value));
    }
  }
}

bool differs(const Option& option, const Option& twin) {
  return std::visit([&](auto* field) { return *field != *std::get<decltype(field)>(twin.field); },
                    option.field);
}

struct Speller {
  const Option& option;
  std::vector<std::string>& words;

  void flag(bool is_set) const {
    const size_t opposite = option.names.find('!');
    words.push_back(is_set || opposite == std::string::npos ? title(option)
                                                            : option.names.substr(opposite + 1));
  }
  void operator()(const bool* field) const { flag(*field); }
  void operator()(const std::optional<bool>* field) const { flag(field->value_or(false)); }
  void operator()(const std::string* field) const {
    words.insert(words.end(), {title(option), option.is_file ? last_part(*field) : *field});
  }
  void operator()(const std::vector<std::string>* field) const {
    for (const std::string& each : *field) (*this)(&each);
  }
  template <class Number>
  void operator()(const Number* field) const {
    words.insert(words.end(), {title(option), fmt::format("{}", *field)});
  }
};

}  // namespace

Option& Option::between(double least, double most) {
  range = {least, most};
  return *this;
}

Option& Option::at_least(int64_t least) { return between(static_cast<double>(least), kMaxContext); }

Option& Option::one_of(std::vector<std::string> words) {
  choices = std::move(words);
  return *this;
}

Option& Option::reads(const std::string& word, int64_t value) {
  synonyms[word] = value;
  return *this;
}

Option& Option::needs(const std::string& name) {
  needed.push_back(name);
  return *this;
}

Option& Option::excludes(const std::string& name) {
  excluded.push_back(name);
  return *this;
}

Option& Option::shows(const std::string& text) {
  shown_default = text;
  return *this;
}

Option& Option::required() {
  is_required = true;
  return *this;
}

Option& Option::size() {
  is_size = true;
  return *this;
}

Option& Option::file() {
  is_file = true;
  return *this;
}

bool Option::has_name(const std::string& name) const { return !spelling(*this, name).empty(); }

Option& OptionList::add(const std::string& names, Option::Field field, const std::string& help) {
  return options.emplace_back(Option{names, field, help, heading});
}

void OptionList::set(std::span<const std::string> settings) {
  std::set<const Option*> given;
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    const std::string name = setting.substr(0, equals);
    const Option& option = options[place_of(*this, name)];
    const bool is_list = std::holds_alternative<std::vector<std::string>*>(option.field);
    if (!given.insert(&option).second && !is_list)
      throw UsageError(title(option) + " takes one value, but was given several");
    Setter setter{option, {}, spelling(option, name).starts_with('!') != name.starts_with('!')};
    if (equals != std::string::npos) setter.value = setting.substr(equals + 1);
    as_usage([&] { concerning(title(option), [&] { std::visit(setter, option.field); }); });
  }
  for (const Option& option : options) {
    if (option.is_required && !given.contains(&option))
      throw UsageError(title(option) + " is required");
  }
}

void OptionList::check(const OptionList& defaults) const {
  const auto is_given = [&](size_t place) {
    return differs(options[place], defaults.options[place]);
  };
  for (size_t place = 0; place < options.size(); ++place) {
    if (!is_given(place)) continue;
    const Option& option = options[place];
    std::visit([&](auto* field) { check_value(option, *field); }, option.field);
    for (const std::string& name : option.needed) {
      if (!is_given(place_of(*this, name))) throw UsageError(title(option) + " requires " + name);
    }
    for (const std::string& name : option.excluded) {
      if (is_given(place_of(*this, name))) throw UsageError(title(option) + " excludes " + name);
    }
  }
}

std::vector<std::string> OptionList::words(const OptionList& defaults) const {
  std::vector<std::string> words;
  for (size_t place = 0; place < options.size(); ++place) {
    const Option& option = options[place];
    if (!title(option).starts_with("--") || !differs(option, defaults.options[place])) continue;
    std::visit([&](const auto* field) { Speller{option, words}(field); }, option.field);
  }
  return words;
}

std::map<std::string, long double> size_suffixes() {
  std::map<std::string, long double> suffixes = {{"b", 1}};
  for (int power = 1; power <= 4; ++power) {
    const std::string prefix(1, " kmgt"[power]);
    suffixes[prefix] = suffixes[prefix + "b"] = std::pow(1000, power);
    suffixes[prefix + "ib"] = std::pow(1024, power);
  }
  return suffixes;
}

}  // namespace tileq
