#include "models/tokenizer/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "base/error.h"
#include "models/text/text.h"

namespace tileq {
namespace {

constexpr const char* kContractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr const char* kThreeDigits = R"(\p{N}{1,3})";

std::string llama_3_pattern(std::string_view digits) {
  return concat(kContractions, R"(|[^\r\n\p{L}\p{N}]?\p{L}+|)", digits,
                R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
}

// Cuts words where lower case turns to upper.
std::string cased_pattern(std::string_view ending, std::string_view digits) {
  const char* start = R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const char* lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  return concat(start, '*', lower, '+', ending, '|', start, '+', lower, '*', ending, '|', digits,
                R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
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
      {.names = {"gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "gigachat",
                 "a.x-4.0", "mellum", "exaone4", "modern-bert", "roberta-bpe", "jina-es", "jina-de",
                 "jina-v1-en", "jina-v2-es", "jina-v2-de", "jina-v2-code"},
       .patterns = {kByteLevelPattern}},
      {.names = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b",
                 "mellum2"},
       .patterns = {kDigitPattern, kByteLevelPattern}},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2",
                 "jina-v5-nano"},
       .patterns = {llama_3_pattern(kThreeDigits)},
       .ignore_merges = true,
       .add_bos = true},
      {.names = {"dbrx", "smaug-bpe", "chatglm-bpe"}, .patterns = {llama_3_pattern(kThreeDigits)}},
      {.names = {"glm4", "glm5"},
       .patterns = {llama_3_pattern(kThreeDigits)},
       .ignore_merges = true},
      {.names = {"qwen2", "deepseek-r1-qwen"},
       .patterns = {llama_3_pattern(kDigitPattern)},
       .nfc = true},
      {.names = {"stablelm2", "megrez", "hunyuan", "solar-open", "grok-2", "kormo", "f2llmv2",
                 "domyn-edge"},
       .patterns = {llama_3_pattern(kDigitPattern)}},
      {.names = {"tekken", "pixtral"},
       .patterns = {cased_pattern("", kDigitPattern)},
       .ignore_merges = true,
       .add_bos = true},
      {.names = {"gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"},
       .patterns = {cased_pattern(concat(kContractions, '?'), kThreeDigits)}},
      {.names = {"deepseek-coder"},
       .patterns = {"[\r\n]", R"(\s?\p{L}+)", R"(\s?\p{P}+)",
                    "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+", kDigitPattern}},
  };
  return kinds;
}

const PreTokenizerKind* find_pre_tokenizer(const std::string& name) {
  for (const PreTokenizerKind& kind : pre_tokenizer_kinds()) {
    if (std::ranges::count(kind.names, name) > 0) return &kind;
  }
  return nullptr;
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
