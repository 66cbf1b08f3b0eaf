// Names, help and limits for the fields of a job's options.
//
// Each struct of options has a function `list_options(OptionList&, Options&)`. That is the one
// place where an option is defined: the command builds its flags from the list, and the C API and
// Python set fields through it by name.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"

namespace tileq {

struct Option {
  // A list takes one more value each time that it is given.
  using Field = std::variant<bool*, std::optional<bool>*, int*, int64_t*, uint32_t*, double*,
                             std::string*, std::vector<std::string>*>;
  struct Range {
    double least;
    double most;
  };

  // Parted by commas, as in "-c,--ctx-size". One in capitals is given by its place on a command
  // line, and one that starts with '!' turns a flag off.
  std::string names;
  Field field;
  std::string help;
  std::string heading{};
  std::optional<Range> range{};
  std::vector<std::string> choices{};
  std::map<std::string, int64_t> synonyms{};
  std::vector<std::string> needed{};
  std::vector<std::string> excluded{};
  std::optional<std::string> shown_default{};
  bool is_required = false;
  bool is_size = false;
  bool is_file = false;

  Option& between(double least, double most);
  // A count, up to kMaxContext.
  Option& at_least(int64_t least);
  // In any case.
  Option& one_of(std::vector<std::string> words);
  // Another way to write a number, such as "all" for -1.
  Option& reads(const std::string& word, int64_t value);
  // Of an option that was added before it.
  Option& needs(const std::string& name);
  Option& excludes(const std::string& name);
  // What the help gives as its default, in place of the field's value.
  Option& shows(const std::string& text);
  Option& required();
  // In bytes, or with one of size_suffixes().
  Option& size();
  // A name that may not be empty.
  Option& file();

  // Case, leading dashes and the choice of '-' or '_' do not count.
  bool has_name(const std::string& name) const;
};

// It points into a struct of options, which must outlive it.
struct OptionList {
  std::deque<Option> options;
  std::string heading;  // In the help, for those that are added next.

  Option& add(const std::string& names, Option::Field field, const std::string& help);

  // Each setting is NAME=VALUE, or the NAME of a flag. Throws UsageError for an unknown name, a
  // value that cannot be read, or a required option that is not among them.
  void set(std::span<const std::string> settings);

  // Throws UsageError for a value out of range, or for two that do not go together. An option
  // counts as given if it differs from the same one in `defaults`.
  void check(const OptionList& defaults) const;

  // The named options that are given, as on a command line. Files lose their folders.
  std::vector<std::string> words(const OptionList& defaults) const;
};

// Such as "gb" and "gib", with their bytes.
std::map<std::string, long double> size_suffixes();

template <class Options>
OptionList options_of(Options& options) {
  OptionList list;
  list_options(list, options);
  return list;
}

// Every job starts with this.
template <class Options>
void check_options(Options options) {
  Options defaults;
  options_of(options).check(options_of(defaults));
}

// Calls `parse`, and counts a refusal as bad usage.
template <class Parse>
decltype(auto) as_usage(const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

}  // namespace tileq
