#include "pipeline/name_pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "base/error.h"

namespace tileq {
namespace {

PCRE2_SPTR pcre2_text(const std::string& text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

struct NamePattern::Code {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> compiled;
};

NamePattern::NamePattern(const std::string& text) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_ = std::make_shared<Code>(
      Code{{pcre2_compile(pcre2_text(text), text.size(), PCRE2_CASELESS, &error, &offset, nullptr),
            pcre2_code_free}});
  if (!code_->compiled) fail(pcre2_message(error), " at character ", offset);
}

bool NamePattern::matches(const std::string& name) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result =
      pcre2_match(code_->compiled.get(), pcre2_text(name), name.size(), 0, 0, match.get(), nullptr);
  if (result < PCRE2_ERROR_NOMATCH) fail(pcre2_message(result), " on ", name);
  return result != PCRE2_ERROR_NOMATCH;
}

}  // namespace tileq
