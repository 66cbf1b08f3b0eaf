#include "tools/tokenizer/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"
#include "tools/text/text.h"

namespace tileq {
namespace {

std::string llama_3_pattern(std::string_view digits) {
  return concat(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)", digits,
                R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
}

// To Hugging Face, \s is Unicode's White_Space. PCRE2's has U+180E too.
std::string spell_out_spaces(const std::string& pattern) {
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";
  const std::string outside_classes = replace_all(pattern, R"([^\s)", "[^" + spaces);
  return replace_all(replace_all(outside_classes, R"(\s)", "[" + spaces + "]"), R"(\S)",
                     "[^" + spaces + "]");
}

PCRE2_SPTR units_of(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

const std::vector<PreTokenizerKind>& pre_tokenizer_kinds() {
  static const std::vector<PreTokenizerKind> kinds = {
      {.names = {"gpt-2"}, .patterns = {kByteLevelPattern}},
      {.names = {"smollm"}, .patterns = {kDigitPattern, kByteLevelPattern}},
      {.names = {"llama-bpe", "llama3", "llama-v3"},
       .patterns = {llama_3_pattern(R"(\p{N}{1,3})")},
       .ignore_merges = true,
       .add_bos = true},
      {.names = {"qwen2", "deepseek-r1-qwen"},
       .patterns = {llama_3_pattern(kDigitPattern)},
       .nfc = true},
  };
  return kinds;
}

std::string pre_tokenizer_names() {
  std::string names;
  for (const PreTokenizerKind& kind : pre_tokenizer_kinds()) {
    names += concat(names.empty() ? "" : ", ", kind.names[0]);
  }
  return names;
}

struct PreTokenizer::Pattern {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

PreTokenizer::PreTokenizer(const PreTokenizerKind& kind) {
  for (const std::string& source : kind.patterns) {
    const std::string text = spell_out_spaces(source);
    int error = 0;
    PCRE2_SIZE offset = 0;
    const auto pattern = std::make_shared<Pattern>();
    pattern->code.reset(pcre2_compile(units_of(text), text.size(), PCRE2_UTF | PCRE2_UCP, &error,
                                      &offset, nullptr));
    if (!pattern->code) fail("PCRE2 error ", error, " in the pattern ", text);
    pcre2_jit_compile(pattern->code.get(), PCRE2_JIT_COMPLETE);
    // These patterns take linear time, so a very long word is no reason to give up.
    pcre2_set_match_limit(pattern->context.get(), UINT32_MAX);
    patterns_.push_back(pattern);
  }
}

void PreTokenizer::split(std::string_view text, size_t level, const OnWord& on_word) const {
  if (text.empty()) return;
  if (level == patterns_.size()) return on_word(text);
  const Pattern& pattern = *patterns_[level];
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  size_t done = 0;
  while (done < text.size()) {
    const int result = pcre2_match(pattern.code.get(), units_of(text), text.size(), done,
                                   PCRE2_NO_UTF_CHECK, match.get(), pattern.context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) fail("PCRE2 error ", result, " while splitting the text");
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
    split(text.substr(done, ends[0] - done), level + 1, on_word);
    split(text.substr(ends[0], ends[1] - ends[0]), level + 1, on_word);
    done = ends[1];
  }
  split(text.substr(done), level + 1, on_word);
}

}  // namespace tileq
