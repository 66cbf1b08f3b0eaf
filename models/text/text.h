#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tileq {

inline constexpr size_t kMaxTextFileBytes = 1 << 30;

// All of a TextFile.
std::string read_text(const std::filesystem::path& path);

// Known by its byte order mark.
void refuse_utf16(std::string_view text);

// Names the line and byte of the first fault.
void check_utf8(std::string_view text);

struct Character {
  int32_t code;  // Negative for a byte that starts no character.
  size_t bytes;
};
Character first_character(std::string_view text);

std::string to_utf8(int32_t code);

// How many bytes of Unicode's White_Space `text` starts with.
size_t leading_space(std::string_view text);

// Expands \n, \r, \t, \', \", \\ and \xHH, as llama-perplexity does.
std::string expand_escapes(std::string_view text);

// Normalization form C of valid UTF-8.
std::string to_nfc(std::string_view text);

// Text that a terminal will show and not obey: control characters, changes of direction and bad
// bytes become escapes. The characters in `allowed` stay.
std::string printable(std::string_view text, std::string_view allowed = {});

// The length of `text` without a last character that more bytes could still complete.
size_t whole_characters(std::string_view text);

// In characters.
size_t text_length(std::string_view text);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Such as "a and 2 more". There must be one.
std::string first_and_more(const std::vector<std::string>& names);

}  // namespace tileq
