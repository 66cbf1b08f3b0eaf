// Results as text. Whatever a cell holds, it stays one cell and stays text.
#pragma once

#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace tileq {

// Both keep a text from being read as Markdown or HTML. The first is for a terminal, and escapes
// only what would break a table or start a tag.
std::string cell_text(std::string_view text);
std::string markdown_text(std::string_view text);

class Table {
 public:
  // A heading that ends in ':' is aligned right, and shown without it.
  explicit Table(std::vector<std::string> headings);

  void add(std::vector<std::string> cells);
  std::string markdown(std::string (*escape)(std::string_view) = cell_text) const;

 private:
  std::vector<bool> right_aligned_;
  std::vector<std::vector<std::string>> rows_;
};

// `records` is an array of objects with the same keys. Values that are arrays are left out.
std::string to_csv(const nlohmann::ordered_json& records);

// In ASCII, with bad UTF-8 replaced. A negative indent gives one line.
std::string to_json(const nlohmann::ordered_json& value, int indent = 2);

}  // namespace tileq
