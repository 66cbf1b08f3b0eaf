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
  // Runs with other ranks or other memory may have left ranges that overlap.
  std::map<int64_t, std::pair<int64_t, std::string>> chain;  // By their ends.
  int64_t covered = 0;
  for (const auto& [first, range] : ranges_.at(key)) {
    if (first <= covered && range.end > covered) chain[covered = range.end] = {first, range.name};
  }
  if (covered != planned.rows()) return {};

  Found found{planned, {}};
  const int64_t stride = planned.row_bytes();
  int64_t counted = 0;
  for (const auto& [end, start] : chain) {
    const std::string bytes = folder_.find<std::string>(start.second).value_or("");
    const int64_t rows = end - start.first;
    if (std::cmp_not_equal(bytes.size(), rows * stride + sizeof(ErrorSums))) {
      folder_.remove(start.second);
      return {};
    }
    const auto sums = load_as<ErrorSums>(&bytes[rows * stride]);
    const double share =
        static_cast<double>(end - std::exchange(counted, end)) / static_cast<double>(rows);
    found.sums += {share * sums.squared_error, share * sums.squared_weights};
  }
  found.tensor.read_rows = [&folder = folder_, chain, stride,
                            held = std::pair<int64_t, std::string>()](int64_t first, int64_t count,
                                                                      uint8_t* out) mutable {
    for (int64_t row = first; row < first + count; ++row, out += stride) {
      const auto& [end, start] = *chain.upper_bound(row);
      if (held.first != end) held = {end, folder.get<std::string>(start.second)};
      std::copy_n(&held.second[(row - start.first) * stride], stride, out);
    }
  };
  return found;
}

void FittedRows::remove(uint64_t key) {
  for (const auto& entry : ranges_[key]) folder_.remove(entry.second.name);
  ranges_.erase(key);
}

}  // namespace tileq
