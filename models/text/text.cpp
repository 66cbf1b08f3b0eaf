#include "models/text/text.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstdlib>
#include <memory>

#include "base/error.h"

namespace tileq {
namespace {

const uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

bool steers_terminal(int32_t code) {
  return utf8proc_category(code) == UTF8PROC_CATEGORY_CC || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

void refuse_utf16(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("it is UTF-16; save it as UTF-8");
  }
}

void check_utf8(std::string_view text) {
  for (size_t i = 0; i < text.size();) {
    const Character character = first_character(text.substr(i));
    if (character.code < 0) {
      fail("the text is not valid UTF-8 at byte ", i, ", on line ",
           std::count(text.begin(), text.begin() + i, '\n') + 1);
    }
    i += character.bytes;
  }
}

Character first_character(std::string_view text) {
  int32_t code = -1;
  const auto length = utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
  return length > 0 ? Character{code, static_cast<size_t>(length)} : Character{-1, 1};
}

std::string to_utf8(int32_t code) {
  uint8_t bytes[4];
  return {bytes, bytes + utf8proc_encode_char(code, bytes)};
}

size_t leading_space(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    const auto [code, bytes] = first_character(text.substr(length));
    const utf8proc_category_t category = utf8proc_category(code);
    const bool separates = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
    if (!separates && code != 0x85 && (code < '\t' || code > '\r')) break;
    length += bytes;
  }
  return length;
}

std::string expand_escapes(std::string_view text) {
  constexpr std::string_view kLetters = "nrt'\"\\";
  constexpr std::string_view kMeanings = "\n\r\t'\"\\";
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view rest = text[i] == '\\' ? text.substr(i + 1, 3) : std::string_view();
    uint8_t byte = 0;
    if (!rest.empty() && kLetters.find(rest[0]) != std::string_view::npos) {
      result += kMeanings[kLetters.find(rest[0])];
      i += 1;
    } else if (rest.size() == 3 && rest[0] == 'x' &&
               std::from_chars(&rest[1], rest.data() + 3, byte, 16).ptr == rest.data() + 3) {
      result += static_cast<char>(byte);
      i += 3;
    } else {
      result += text[i];
    }
  }
  return result;
}

std::string to_nfc(std::string_view text) {
  // Sorting a run of marks takes utf8proc quadratic time. Real text has at most 30.
  constexpr int kMaxMarks = 256;
  int marks = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const auto [code, bytes] = first_character(rest);
    marks = utf8proc_category(code) == UTF8PROC_CATEGORY_MN ||
                    utf8proc_category(code) == UTF8PROC_CATEGORY_MC
                ? marks + 1
                : 0;
    if (marks > kMaxMarks) fail("the text has more than ", kMaxMarks, " combining marks in a row");
    rest.remove_prefix(bytes);
  }
  uint8_t* mapped = nullptr;
  const auto length =
      utf8proc_map(bytes_of(text), std::ssize(text), &mapped,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(mapped, std::free);
  if (length < 0) fail("cannot normalize the text: ", utf8proc_errmsg(length));
  return {mapped, mapped + length};
}

std::string printable(std::string_view text, std::string_view allowed) {
  std::string result;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (code >= 0 && (!steers_terminal(code) || allowed.find(text[0]) != std::string_view::npos)) {
      result += text.substr(0, bytes);
    } else if (code == '\n') {
      result += "\\n";
    } else if (bytes == 1) {
      result += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else {
      result += fmt::format("\\u{:04x}", code);
    }
    text.remove_prefix(bytes);
  }
  return result;
}

size_t whole_characters(std::string_view text) {
  for (size_t tail = 1; tail <= std::min<size_t>(3, text.size()); ++tail) {
    const char byte = text[text.size() - tail];
    if (is_continuation(byte)) continue;
    const size_t needed = std::countl_one(static_cast<uint8_t>(byte));
    return needed > tail ? text.size() - tail : text.size();
  }
  return text.size();
}

size_t text_length(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t found = text.find(from); found != std::string_view::npos; found = text.find(from)) {
    result.append(text.substr(0, found)).append(to);
    text.remove_prefix(found + from.size());
  }
  return result.append(text);
}

std::string first_and_more(const std::vector<std::string>& names) {
  return names.size() > 1 ? concat(names[0], " and ", names.size() - 1, " more") : names[0];
}

}  // namespace tileq
