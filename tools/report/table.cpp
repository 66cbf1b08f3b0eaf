#include "tools/report/table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "models/text/text.h"

namespace tileq {
namespace {

std::string csv_cell(const nlohmann::ordered_json& value) {
  if (value.is_boolean()) return value.get<bool>() ? "1" : "0";
  if (!value.is_string()) return value.dump();
  const std::string text = printable(value.get<std::string>());
  // A spreadsheet would run text that starts like a formula.
  return fmt::format("\"{}{}\"", text.find_first_of("=+-@") == 0 ? "'" : "",
                     replace_all(text, "\"", "\"\""));
}

}  // namespace

std::string cell_text(std::string_view text) {
  return replace_all(replace_all(printable(text), "|", "\\|"), "<", "\\<");
}

std::string markdown_text(std::string_view text) {
  const std::string safe = printable(text);
  const auto is_in_word = [&](size_t at) {
    return at < safe.size() && std::isalnum(static_cast<uint8_t>(safe[at])) != 0;
  };
  std::string escaped;
  for (size_t i = 0; i < safe.size(); ++i) {
    const bool is_markup = std::string_view("\\`*[]<>|&~$#").find(safe[i]) != std::string::npos ||
                           (safe[i] == '_' && !(is_in_word(i - 1) && is_in_word(i + 1)));
    escaped += is_markup ? std::string{'\\', safe[i]} : std::string{safe[i]};
  }
  return escaped;
}

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    right_aligned_.push_back(heading.ends_with(':'));
    if (right_aligned_.back()) heading.pop_back();
  }
  add(std::move(headings));
}

void Table::add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }

std::string Table::markdown(std::string (*escape)(std::string_view)) const {
  std::vector<std::vector<std::string>> rows = rows_;
  for (auto& row : rows) std::ranges::transform(row, row.begin(), escape);
  constexpr size_t kMaxPaddedWidth = 100;
  std::vector<size_t> widths(right_aligned_.size(), 3);
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(text_length(row[i]), kMaxPaddedWidth));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], text_length(row[i])), ' ');
      text += fmt::format("| {} ", right_aligned_[i] ? padding + row[i] : row[i] + padding);
    }
    text += "|\n";
    if (&row != &rows.front()) continue;
    for (size_t i = 0; i < row.size(); ++i) {
      text +=
          fmt::format("| {}{} ", std::string(widths[i] - 1, '-'), right_aligned_[i] ? ':' : '-');
    }
    text += "|\n";
  }
  return text;
}

std::string to_csv(const nlohmann::ordered_json& records) {
  std::string text;
  for (const auto& record : records) {
    std::vector<std::string> keys;
    std::vector<std::string> cells;
    for (const auto& item : record.items()) {
      if (item.value().is_array()) continue;
      keys.push_back(item.key());
      cells.push_back(csv_cell(item.value()));
    }
    if (text.empty()) text = fmt::format("{}\n", fmt::join(keys, ","));
    text += fmt::format("{}\n", fmt::join(cells, ","));
  }
  return text;
}

std::string to_json(const nlohmann::ordered_json& value, int indent) {
  return value.dump(indent, ' ', true, nlohmann::ordered_json::error_handler_t::replace) + "\n";
}

}  // namespace tileq
