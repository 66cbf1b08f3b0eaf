#include "models/checkpoint/json_file.h"

#include <algorithm>
#include <array>

#include "base/placeholder.h"
#include "models/text/text.h"

namespace tileq {
namespace {

// The parser takes any depth, but copying, comparing or printing its result recurses. That result
// is also many times the size of the text, so entries are counted before it is built.
// Returns whether a capital N or I stands outside the strings, as in NaN and Infinity.
bool check_limits(std::string_view text, const MappedFile* file, int64_t most_entries) {
  bool has_names = false;
  constexpr size_t kPiece = 8 << 20;
  std::vector<int64_t> entries;  // Of each open array or object.
  bool in_string = false;
  for (size_t i = 0, released = 0; i < text.size(); ++i) {
    if (file != nullptr && i >= released + kPiece) {
      file->release(&text[released] - file->text().data(), kPiece);
      released += kPiece;
    }
    const char c = text[i];
    if (c == '\\') {
      ++i;
    } else if (c == '"' || in_string) {
      in_string ^= c == '"';
    } else if (c == '[' || c == '{') {
      entries.push_back(1);
      if (std::ssize(entries) > kMaxJsonNesting)
        fail("its JSON is nested more than ", kMaxJsonNesting, " deep");
    } else if ((c == ']' || c == '}') && !entries.empty()) {
      entries.pop_back();
    } else if (c == ',' && !entries.empty() && ++entries.back() > most_entries) {
      fail("an array or object in its JSON has more than the limit of ", most_entries, " entries");
    } else if (c == 'N' || c == 'I') {
      has_names = true;
    }
  }
  return has_names;
}

// Python writes these numbers by name, which JSON does not allow.
std::string with_names_quoted(std::string_view text) {
  constexpr std::array<std::string_view, 3> kNames = {"NaN", "Infinity", "-Infinity"};
  std::string quoted;
  for (bool in_string = false; !text.empty();) {
    const auto name =
        std::ranges::find_if(kNames, [&](auto each) { return text.starts_with(each); });
    if (!in_string && name != kNames.end()) {
      quoted.append(1, '"').append(*name).append(1, '"');
      text.remove_prefix(name->size());
      continue;
    }
    const std::string_view next = text.substr(0, text[0] == '\\' ? 2 : 1);
    in_string ^= next == "\"";
    quoted += next;
    text.remove_prefix(next.size());
  }
  return quoted;
}

}  // namespace

Json parse_json(std::string_view text, const MappedFile* file, int64_t most_entries) {
  if (std::ssize(text) > kMaxJsonBytes) {
    fail("its JSON has ", text.size(), " bytes, above the limit of ", kMaxJsonBytes);
  }
  return check_limits(text, file, most_entries) ? Json::parse(with_names_quoted(text))
                                                : Json::parse(text);
}

Json read_json(const std::filesystem::path& path) {
  const MappedFile file(path);
  return concerning_json(path, [&] {
    refuse_placeholder(file.text());
    refuse_utf16(file.text());
    Json json = parse_json(file.text(), &file);
    file.check_unchanged();
    if (!json.is_object()) fail("it does not hold a JSON object");
    return json;
  });
}

Json read_json_if_present(const std::filesystem::path& path) {
  return is_present(path) ? read_json(path) : Json();
}

std::vector<std::string> read_keys_in_order(const std::filesystem::path& path,
                                            const std::string& parent) {
  std::vector<std::string> keys;
  bool in_parent = false;
  const auto note_key = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::key) {
      if (depth == 1) in_parent = parsed == parent;
      if (parent.empty() ? depth == 1 : depth == 2 && in_parent) keys.push_back(parsed);
    }
    return false;  // No value is kept.
  };
  const MappedFile file(path);
  concerning_json(path, [&] { return Json::parse(with_names_quoted(file.text()), note_key); });
  return keys;
}

}  // namespace tileq
