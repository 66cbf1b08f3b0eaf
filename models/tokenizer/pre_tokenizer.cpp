#include "models/tokenizer/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "base/error.h"
#include "models/text/text.h"
#include "models/tokenizer/unicode_versions.h"

namespace tileq {
namespace {

constexpr const char* kContractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr const char* kThreeDigits = R"(\p{N}{1,3})";
constexpr const char* kSpaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kTrailingSpaces = R"(\s+$)";
constexpr const char* kUpperClass = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
constexpr const char* kLowerClass = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
constexpr const char* kUpperButHan = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
constexpr const char* kLowerButHan = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])";
constexpr const char* kDeepSeekIdeographs = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";
constexpr const char* kDeepSeekLetters =
    "A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-\u02AF"
    "\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1"
    "\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5\u13F8-\u13FD"
    "\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D"
    "\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4"
    "\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC"
    "\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128"
    "\u212A-\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B"
    "\u2C7E-\u2CE4\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787"
    "\uA78B-\uA78E\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A"
    "\U00010400-\U0001044F\U000104B0-\U000104D3\U000104D8-\U000104FB\U00010C80-\U00010CB2"
    "\U00010CC0-\U00010CF2\U000118A0-\U000118DF\U0001E900-\U0001E943";

std::string llama_3_pattern(std::string_view digits) {
  return concat(kContractions, R"(|[^\r\n\p{L}\p{N}]?\p{L}+|)", digits,
                R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|)", kSpaces);
}

std::string qwen_3_5_pattern() {
  return concat(kContractions, R"(|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})",
                R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)", kSpaces);
}

std::string deepseek_3_pattern() {
  return concat(R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+)",
                R"(|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)", kSpaces);
}

// Cuts words where lower case turns to upper.
std::string cased_words(std::string_view upper, std::string_view lower, std::string_view ending) {
  const std::string start = concat(R"([^\r\n\p{L}\p{N}]?)", upper);
  return concat(start, '*', lower, '+', ending, '|', start, '+', lower, '*', ending);
}

std::string cased_pattern(std::string_view ending, std::string_view digits) {
  return concat(cased_words(kUpperClass, kLowerClass, ending), '|', digits,
                R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|)", kSpaces);
}

std::string gpt_4o_pattern() { return cased_pattern(concat(kContractions, '?'), kThreeDigits); }

std::string kimi_pattern() {
  return concat(R"([\p{Han}]+|)",
                cased_words(kUpperButHan, kLowerButHan, concat(kContractions, '?')), '|',
                kThreeDigits, R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|)", kSpaces);
}

// To Hugging Face, \s is Unicode's White_Space. PCRE2's has U+180E too.
std::string spell_out_spaces(const std::string& pattern) {
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";
  const std::string outside_classes = replace_all(pattern, R"([^\s)", "[^" + spaces);
  return replace_all(replace_all(outside_classes, R"(\s)", "[" + spaces + "]"), R"(\S)",
                     "[^" + spaces + "]");
}

// PCRE2 cannot intersect classes, and a lookahead would take stack for each character of a word. So
// these list all that is left out.
std::string spell_out_han(std::string pattern) {
  const std::string others = R"(\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])";
  pattern = replace_all(pattern, kUpperButHan, R"([^\p{Ll})" + others);
  pattern = replace_all(pattern, kLowerButHan, R"([^\p{Lu}\p{Lt})" + others);
  // From 10.40 on, a script's bare name also takes in the punctuation that is used with it.
  return PCRE2_MINOR < 40 ? pattern : replace_all(pattern, R"(\p{Han})", R"(\p{sc:Han})");
}

std::string for_pcre2(const std::string& pattern) {
  // Trying again from each space of a stretch would take the square of its length.
  return spell_out_spaces(pattern == kTrailingSpaces ? R"((?<!\s)\s++$)" : spell_out_han(pattern));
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
       .ignore_merges = true,
       .needs_sign = true},
      {.names = {"qwen2", "deepseek-r1-qwen"},
       .patterns = {llama_3_pattern(kDigitPattern)},
       .nfc = true},
      {.names = {"stablelm2", "megrez", "hunyuan", "solar-open", "grok-2", "kormo", "f2llmv2",
                 "domyn-edge", "openpangu"},
       .patterns = {llama_3_pattern(kDigitPattern)}},
      {.names = {"tekken", "pixtral"},
       .patterns = {cased_pattern("", kDigitPattern)},
       .ignore_merges = true,
       .add_bos = true},
      {.names = {"qwen35"}, .patterns = {qwen_3_5_pattern()}, .nfc = true},
      {.names = {"gpt-4o", "kanana2", "talkie"}, .patterns = {gpt_4o_pattern()}},
      {.names = {"llama4", "inkling2", "granite-embed-multi-97m"},
       .patterns = {gpt_4o_pattern()},
       .ignore_merges = true,
       .needs_sign = true},
      {.names = {"minimax-m2"}, .patterns = {gpt_4o_pattern()}, .nfc = true, .needs_sign = true},
      {.names = {"kimi-k2"}, .patterns = {kimi_pattern()}, .ignore_merges = true, .by_rank = true},
      {.names = {"deepseek-coder"},
       .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", kDeepSeekIdeographs,
                    kDigitPattern}},
      {.names = {"deepseek-llm"},
       .patterns = {R"([\r\n])", concat(R"(\s?[)", kDeepSeekLetters, "]+"),
                    "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+",
                    kTrailingSpaces, kDeepSeekIdeographs, kDigitPattern}},
      {.names = {"deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"},
       .patterns = {kThreeDigits, "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+",
                    deepseek_3_pattern()}},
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
  bool has_properties = false;  // The others name characters by their codes.
};

PreTokenizer::PreTokenizer(const PreTokenizerKind& kind) {
  for (const std::string& source : kind.patterns) {
    const std::string text = for_pcre2(source);
    int error = 0;
    PCRE2_SIZE offset = 0;
    const auto pattern = std::make_shared<Pattern>();
    pattern->code.reset(pcre2_compile(units_of(text), text.size(), PCRE2_UTF | PCRE2_UCP, &error,
                                      &offset, nullptr));
    if (!pattern->code) fail("PCRE2 error ", error, " in the pattern ", text);
    pcre2_jit_compile(pattern->code.get(), PCRE2_JIT_COMPLETE);
    // These patterns take linear time, so a very long word is no reason to give up.
    pcre2_set_match_limit(pattern->context.get(), UINT32_MAX);
    pattern->has_properties = source.find(R"(\p{)") != std::string::npos;
    patterns_.push_back(pattern);
  }
}

void PreTokenizer::split(std::string_view text, const OnWord& on_word) const {
  split(text, with_older_characters(text).data(), 0, on_word);
}

void PreTokenizer::split(std::string_view text, const char* older, size_t level,
                         const OnWord& on_word) const {
  if (text.empty()) return;
  if (level == patterns_.size()) return on_word(text);
  const Pattern& pattern = *patterns_[level];
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SPTR subject =
      units_of(pattern.has_properties ? std::string_view(older, text.size()) : text);
  const auto split_part = [&](size_t begin, size_t end) {
    split(text.substr(begin, end - begin), older + begin, level + 1, on_word);
  };
  size_t done = 0;
  while (done < text.size()) {
    const int result = pcre2_match(pattern.code.get(), subject, text.size(), done,
                                   PCRE2_NO_UTF_CHECK, match.get(), pattern.context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) fail("PCRE2 error ", result, " while splitting the text");
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
    split_part(done, ends[0]);
    split_part(ends[0], ends[1]);
    done = ends[1];
  }
  split_part(done, text.size());
}

}  // namespace tileq
