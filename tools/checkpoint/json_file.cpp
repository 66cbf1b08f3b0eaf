#include "tools/checkpoint/json_file.h"

#include "base/placeholder.h"
#include "tools/text/text.h"

namespace tileq {
namespace {

// The parser takes any depth, but copying, comparing or printing its result recurses. That result
// is also many times the size of the text, so entries are counted before it is built.
void check_limits(std::string_view text, const MappedFile* file, int64_t most_entries) {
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
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, const MappedFile* file, int64_t most_entries) {
  if (std::ssize(text) > kMaxJsonBytes) {
    fail("its JSON has ", text.size(), " bytes, above the limit of ", kMaxJsonBytes);
  }
  check_limits(text, file, most_entries);
  return Json::parse(text);
}

Json read_json(const std::filesystem::path& path) {
  const MappedFile file(path);
  return concerning_json(path, [&] {
    refuse_placeholder(file.text());
    refuse_utf16(file.text());
    Json json = parse_json(file.text(), &file);
    if (!json.is_object()) fail("it does not hold a JSON object");
    return json;
  });
}

}  // namespace tileq
