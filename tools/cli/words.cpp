#include "tools/cli/words.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <regex>
#include <utility>

#include "base/error.h"
#include "base/letters.h"
#include "tools/cli/common.h"
#include "tools/cli/peer_options.h"

namespace tileq::cli {
namespace {

bool is_letter(char c) { return std::isalpha(static_cast<uint8_t>(c)) != 0; }

// Not a negative number, nor -t4.
bool looks_like_option(const std::string& word) {
  return word.starts_with("--") || (word.size() > 1 && word[0] == '-' && is_letter(word[1]) &&
                                    (word.size() == 2 || is_letter(word[2])));
}

bool is_switch_value(const std::string& word) {
  constexpr size_t kLongest = 64;
  const std::regex list("((0|1|on|off|auto|true|false|enabled|disabled),?)+");
  return word.size() < kLongest && std::regex_match(word, list);
}

// llama-bench's FIRST-LAST, FIRST-LAST+STEP and FIRST-LAST*FACTOR, anywhere in a comma list.
std::string with_ranges_expanded(std::string list) {
  constexpr size_t kMostValues = 4096;
  const std::regex range(R"((\d{1,9})-(\d{1,9})(?:([+*])(\d{1,9}))?)");
  std::string result;
  for (std::smatch found; std::regex_search(list, found, range); list = found.suffix()) {
    const int64_t step = found[4].matched ? std::stoll(found[4]) : 1;
    std::vector<int64_t> values;
    for (int64_t value = std::stoll(found[1]); value <= std::stoll(found[2]);
         value = found[3] == "*" ? value * step : value + step) {
      if (values.size() == kMostValues)
        throw UsageError(concat("the range ", found[0], " has more than ", kMostValues, " values"));
      values.push_back(value);
    }
    if (values.empty()) throw UsageError(concat("the range ", found[0], " is empty"));
    result += fmt::format("{}{}", found.prefix().str(), fmt::join(values, ","));
  }
  return result + list;
}

class Translator {
 public:
  Translator(const std::string& command, std::span<const std::string> words,
             const TakesValue& takes_value)
      : command_(command), rest_(words), takes_value_(takes_value) {}

  std::vector<std::string> run() {
    while (!rest_.empty() && rest_[0] != "--") {
      if (const std::string word = next(); looks_like_option(word)) {
        option(word);
      } else {
        own_.push_back(word);
      }
    }
    own_.insert(own_.end(), rest_.begin(), rest_.end());
    for (const auto& [reason, names] : ignored_)
      log("note: ignoring {}: {}", fmt::join(names, ", "), reason);
    return own_;
  }

 private:
  std::string next() { return std::exchange(rest_, rest_.subspan(1))[0]; }

  // Where the peers give a value to what is a flag here, that becomes 0 or 1.
  void read_switch(const std::string& name, std::optional<std::string>& value) {
    const PeerOptions* twin = find_peer_option(command_, name);
    if (twin == nullptr || twin->values != PeerOptions::kSwitch) return;
    if (!value && !rest_.empty() && is_switch_value(rest_[0])) value = next();
    if (!value || !is_switch_value(*value)) return;
    const std::string last = value->substr(value->rfind(',') + 1);
    if (last != *value) log("note: of {} {}, only the last is taken", name, *value);
    value = is_listed("0 off false disabled auto", last) ? "0" : "1";
  }

  void option(const std::string& word) {
    const size_t equals = word.find('=');
    std::string name = word.substr(0, equals);
    std::ranges::replace(name, '_', '-');  // The peers take --top_p too.
    std::optional<std::string> value;
    if (equals != std::string::npos) value = word.substr(equals + 1);
    const std::string own(own_name(name));
    if (const std::optional<bool> has_value = takes_value_(own)) {
      if (!*has_value) {
        read_switch(name, value);
        return own_.push_back(value ? concat(own, '=', *value) : own);
      }
      own_.push_back(own);
      if (!value && rest_.empty()) return;
      if (!value) value = next();
      const bool has_ranges =
          command_ == "bench" && !is_listed("-m --model --override-tensor", own);
      return own_.push_back(has_ranges ? with_ranges_expanded(*value) : *value);
    }
    if (name == "--offline") {  // huggingface_hub takes that from the environment.
      setenv("HF_HUB_OFFLINE", "1", 1);
      return;
    }
    const PeerOptions* peer = find_peer_option(command_, name);
    if (peer == nullptr) throw UsageError("the option " + name + " is unknown");
    const bool takes_next = peer->values == PeerOptions::kSwitch
                                ? !rest_.empty() && is_switch_value(rest_[0])
                                : peer->values > 0;
    if (!value && takes_next && rest_.empty()) throw UsageError(name + " needs a value");
    if (!value && takes_next) value = next();
    if (!peer->is_harmless(value.value_or(""))) {
      throw UsageError(concat(name, value ? " " + *value : "",
                              " would change the result, and is not supported: ", peer->reason));
    }
    std::vector<std::string>& names = ignored_[peer->reason];
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }

  const std::string& command_;
  std::span<const std::string> rest_;
  const TakesValue& takes_value_;
  std::vector<std::string> own_;
  std::map<std::string_view, std::vector<std::string>> ignored_;  // By the reason.
};

}  // namespace

std::vector<std::string> own_words(const std::string& command, std::span<const std::string> words,
                                   const TakesValue& takes_value) {
  return Translator(command, words, takes_value).run();
}

}  // namespace tileq::cli
