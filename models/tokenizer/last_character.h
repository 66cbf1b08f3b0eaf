#pragma once

#include <string_view>

namespace tileq {

// Of valid UTF-8. Empty if `text` is.
inline std::string_view last_character(std::string_view text) {
  if (text.empty()) return text;
  size_t start = text.size() - 1;
  while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
  return text.substr(start);
}

}  // namespace tileq
