#include "models/checkpoint/card/model_id.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <regex>

#include "base/letters.h"
#include "models/text/text.h"

namespace tileq {
namespace {

// No repository or folder has a longer name, and std::regex recurses on each character.
constexpr size_t kMaxIdBytes = 255;
constexpr std::string_view kUnits = "KMBT";  // Powers of 1000.

enum class Word { kOther, kVersion, kType, kSize, kSizeName, kTuning };

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
char capital(char c) { return is_lower(c) ? static_cast<char>(c - 'a' + 'A') : c; }

std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words(1);
  for (const char c : name) {
    if (c != '-' && c != ' ') {
      words.back() += c;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

Word kind_of(const std::string& word) {
  static const std::pair<std::regex, Word> kKinds[] = {
      {std::regex(R"((v|iter)?[0-9]+(\.[0-9]+)*)"), Word::kVersion},
      {std::regex(R"(i?q[0-9](_\w)*|b?fp?(16|32))"), Word::kType},
      {std::regex(R"((a|[0-9]+x)?[0-9]+([._][0-9]+)?[kmbt][0-9]?)"), Word::kSize},
      {std::regex("mini|small|medium|large|xl|xxl"), Word::kSizeName},
      {std::regex("chat|instruct|vision|lora"), Word::kTuning}};
  for (const auto& [pattern, kind] : kKinds) {
    if (std::regex_match(to_lower(word), pattern)) return kind;
  }
  return Word::kOther;
}

// "1b7" and "1_7b" both become "1.7B".
std::string usual_size(const std::string& word) {
  std::string size = replace_all(word, "_", ".");
  if (is_digit(size.back())) {
    std::swap(size[size.size() - 2], size.back());
    size.insert(size.size() - 2, ".");
  }
  size.back() = capital(size.back());
  return size;
}

// Sizes such as "8x7B" and "A3B" count only some of the weights, and always pass.
bool could_count(const std::string& size, int64_t weights) {
  double number = 0;
  if (std::from_chars(size.data(), &size.back(), number).ptr != &size.back()) return true;
  const double count = number * std::pow(1000, kUnits.find(size.back()) + 1);
  return std::abs(count / static_cast<double>(weights) - 1) <= 0.875;
}

void append_word(std::string& text, const std::string& word) {
  text += (text.empty() ? "" : "-") + word;
}

}  // namespace

ModelId parse_model_id(std::string_view id, int64_t weights) {
  ModelId result;
  result.name = id;
  if (id.size() > kMaxIdBytes || id.find(' ') != std::string_view::npos) return result;
  if (const size_t slash = id.find('/'); slash != std::string_view::npos) {
    if (!id.starts_with('.')) result.organization = id.substr(0, slash);
    result.name = id.substr(slash + 1);
  }

  std::vector<std::string> words = words_of(result.name);
  std::vector<Word> kinds;
  for (std::string& word : words) {
    Word kind = kind_of(word);
    if (kinds.empty() && kind != Word::kVersion) kind = Word::kOther;
    if (kind == Word::kSize && could_count(usual_size(word), weights)) {
      word = usual_size(word);
    } else if (kind == Word::kSize) {
      word = to_lower(word);
      kind = Word::kTuning;
    }
    kinds.push_back(kind);
  }
  if (std::ranges::count(kinds, Word::kSize) > 0) {
    std::ranges::replace(kinds, Word::kSizeName, Word::kOther);
  }

  // The basename is the opening words, less a version that ends the name.
  size_t end = 0;
  while (end < words.size() && (kinds[end] == Word::kVersion ||
                                (kinds[end] == Word::kOther && !is_digit(words[end][0])))) {
    ++end;
  }
  if (end == words.size()) {
    while (end > 0 && kinds[end - 1] == Word::kVersion) --end;
  }
  for (size_t i = 0; i < words.size(); ++i) {
    if (i < end) {
      append_word(result.basename, words[i]);
    } else if (kinds[i] == Word::kVersion) {
      append_word(result.version, words[i]);
    } else if (kinds[i] == Word::kSize || kinds[i] == Word::kSizeName) {
      append_word(result.size_label, words[i]);
    } else if (kinds[i] != Word::kType) {
      append_word(result.finetune, words[i]);
    }
  }
  if (end == words.size()) result.basename.clear();  // It would only repeat the name.
  return result;
}

std::string title_of(std::string_view name) {
  std::vector<std::string> words = words_of(name);
  for (std::string& word : words) {
    const bool is_number = is_digit(word[0]) || (word[0] == 'v' && is_digit(word[1]));
    if (is_number || std::ranges::any_of(word, is_upper)) continue;
    for (size_t i = word.size(); i-- > 0;) {
      const bool follows_letter = i > 0 && (is_lower(word[i - 1]) || (word[i - 1] & 0x80) != 0);
      if (!follows_letter) word[i] = capital(word[i]);
    }
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::string size_label_of(const ModelData& model) {
  int64_t experts = 1;
  double count = 0;  // With one expert.
  for (const Tensor& tensor : model.tensors()) {
    experts = std::max(experts, tensor.matrices());
    count += static_cast<double>(tensor.columns() * tensor.matrix_rows());
  }
  size_t unit = 0;
  for (count /= 1000; count > 1000 && unit + 1 < kUnits.size(); ++unit) count /= 1000;
  return fmt::format("{}{:.{}f}{}", experts > 1 ? fmt::format("{}x", experts) : "", count,
                     count < 9.5 ? 1 : 0, kUnits[unit]);
}

}  // namespace tileq
