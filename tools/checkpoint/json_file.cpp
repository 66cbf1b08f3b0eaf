#include "tools/checkpoint/json_file.h"

#include "base/mapped_file.h"
#include "base/placeholder.h"

namespace tileq {
namespace {

// The parser takes any depth, but copying, comparing or printing its result recurses.
void check_nesting(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string && (text[i] == ']' || text[i] == '}')) {
      --depth;
    } else if (!in_string && (text[i] == '[' || text[i] == '{') && ++depth > kMaxJsonNesting) {
      fail("its JSON is nested more than ", kMaxJsonNesting, " deep");
    }
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  if (std::ssize(text) > kMaxJsonBytes) {
    fail("its JSON has ", text.size(), " bytes, above the limit of ", kMaxJsonBytes);
  }
  check_nesting(text);
  return Json::parse(text);
}

Json read_json(const std::filesystem::path& path) {
  const MappedFile file(path);
  return concerning_json(path, [&] {
    refuse_placeholder(file.text());
    Json json = parse_json(file.text());
    if (!json.is_object()) fail("it does not hold a JSON object");
    return json;
  });
}

}  // namespace tileq
