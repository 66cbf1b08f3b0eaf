// The case of ASCII letters, whatever the locale.
#pragma once

#include <string>
#include <string_view>

namespace tileq {

inline std::string to_lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline bool same_but_for_case(std::string_view a, std::string_view b) {
  return a.size() == b.size() && to_lower(a) == to_lower(b);
}

// Whether `word` is in a list that is parted by spaces.
inline bool is_listed(std::string_view list, std::string_view word) {
  const auto spaced = [](std::string_view text) { return std::string(" ").append(text) += ' '; };
  return spaced(list).find(spaced(word)) != std::string::npos;
}

}  // namespace tileq
