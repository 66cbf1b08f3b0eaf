#include <array>

#include "tests/fuzz/targets.h"

namespace tileq::test::fuzz {
namespace {

constexpr std::string_view kHeading = "\n=== ";

constexpr std::array kValues = {"0",
                                "1",
                                "2",
                                "3",
                                "4",
                                "7",
                                "8",
                                "16",
                                "31",
                                "32",
                                "33",
                                "64",
                                "96",
                                "128",
                                "256",
                                "-1",
                                "4096",
                                "65536",
                                "16777216",
                                "2147483647",
                                "4294967296",
                                "9223372036854775807",
                                "-9223372036854775808",
                                "0.5",
                                "1e-40",
                                "1e38",
                                "1e300",
                                "null",
                                "true",
                                "false",
                                "\"\"",
                                "[]",
                                "{}",
                                "[1]",
                                "[[]]",
                                "\"\\u0000\""};

// A string or a bare word, at or after a random place.
std::pair<size_t, size_t> pick_token(const std::string& text, std::mt19937& engine) {
  const size_t mark = text.find_first_of(":,[", engine() % text.size());
  const size_t first = text.find_first_not_of(":,[{ \n", mark);
  if (first == std::string::npos) return {text.size(), 0};
  if (text[first] == '"')
    return {first, std::min(text.find('"', first + 1), text.size() - 1) + 1 - first};
  return {first, std::min(text.find_first_of(",]}\n", first), text.size()) - first};
}

}  // namespace

std::string bundled(const Bundle& files) {
  std::string input;
  for (const auto& [name, bytes] : files)
    input.append(kHeading).append(name).append("\n").append(bytes);
  return input;
}

Bundle unbundled(std::string_view input) {
  Bundle files;
  for (size_t at = input.find(kHeading); at != std::string_view::npos;) {
    input.remove_prefix(at + kHeading.size());
    at = input.find(kHeading);
    const std::string_view part = input.substr(0, at);
    const size_t line = part.find('\n');
    if (line != std::string_view::npos)
      files[std::string(part.substr(0, line))] = part.substr(line + 1);
  }
  return files;
}

void change_a_value(std::string& text, std::mt19937& engine) {
  if (text.empty()) return;
  const auto [first, length] = pick_token(text, engine);
  const auto [other, other_length] = pick_token(text, engine);
  const std::string old = text.substr(first, length);
  const bool is_borrowed = engine() % 4 < (old.starts_with('"') ? 3U : 1U);
  const std::string fresh =
      is_borrowed ? text.substr(other, other_length) : kValues[engine() % kValues.size()];
  if (old.empty() || engine() % 4 != 0) {
    text.replace(first, length, fresh);
    return;
  }
  // A size is written in many places, which have to agree to get past the checks.
  for (size_t at = text.find(old); at != std::string::npos; at = text.find(old, at + 1)) {
    const bool is_whole = at > 0 &&
                          std::string_view(":,[ ").find(text[at - 1]) != std::string::npos &&
                          text.find_first_of(",]}\n", at) == at + old.size();
    if (!is_whole) continue;
    text.replace(at, old.size(), fresh);
    at += fresh.size();
  }
}

}  // namespace tileq::test::fuzz
