#include "pipeline/quantize/fitted_rows.h"

#include <sstream>

#include "ggml/bytes.h"

namespace tileq {
namespace {

constexpr std::string_view kFittedStart = "fitted-";

}  // namespace

void FittedRows::put(uint64_t key, int64_t first, int64_t end, std::span<const uint8_t> bytes,
                     const ErrorSums& sums) {
  std::string all(bytes_of(bytes));
  append_number(all, sums);
  folder_.put(concat(kFittedStart, key, '-', first, '-', end), all);
}

void FittedRows::look() {
  ranges_.clear();
  for (const std::string& name : folder_.names(std::string(kFittedStart))) {
    std::istringstream numbers(name.substr(kFittedStart.size()));
    uint64_t key = 0;
    int64_t first = 0;
    int64_t end = 0;
    char dash = 0;
    if (numbers >> key >> dash >> first >> dash >> end && first < end)
      ranges_[key].emplace(first, Range{end, name});
  }
}

std::optional<FittedRows::Found> FittedRows::find(uint64_t key, const Tensor& planned) const {
  if (!ranges_.contains(key)) return {};
  const Ranges& ranges = ranges_.at(key);
  int64_t covered = 0;
  for (const auto& [first, range] : ranges) {
    if (first != covered) return {};
    covered = range.end;
  }
  if (covered != planned.rows()) return {};

  Found found{planned, {}};
  const int64_t stride = planned.row_bytes();
  for (const auto& [first, range] : ranges) {
    const std::string bytes = folder_.find<std::string>(range.name).value_or("");
    const size_t sums_at = (range.end - first) * stride;
    if (bytes.size() != sums_at + sizeof(ErrorSums)) return {};
    found.sums += load_as<ErrorSums>(&bytes[sums_at]);
  }
  found.tensor.read_rows = [&folder = folder_, ranges, stride, name = std::string(),
                            bytes = std::string()](int64_t first, int64_t count,
                                                   uint8_t* out) mutable {
    for (int64_t row = first; row < first + count; ++row, out += stride) {
      const auto& [start, range] = *std::prev(ranges.upper_bound(row));
      if (name != range.name) bytes = folder.get<std::string>(range.name);
      name = range.name;
      std::copy_n(&bytes[(row - start) * stride], stride, out);
    }
  };
  return found;
}

void FittedRows::remove_all() {
  for (const std::string& name : folder_.names(std::string(kFittedStart))) folder_.remove(name);
  ranges_.clear();
}

void FittedRows::remove(uint64_t key) {
  for (const auto& entry : ranges_[key]) folder_.remove(entry.second.name);
  ranges_.erase(key);
}

}  // namespace tileq
