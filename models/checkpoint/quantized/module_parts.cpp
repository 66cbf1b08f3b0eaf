#include "models/checkpoint/quantized/module_parts.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/half.h"

namespace tileq {
namespace {

int bytes_of(const std::string& dtype) {
  static const std::map<std::string, int> kBytes = {
      {"U8", 1},  {"I8", 1},  {"I16", 2}, {"F16", 2},     {"BF16", 2},   {"I32", 4},
      {"U32", 4}, {"F32", 4}, {"I64", 8}, {"F8_E4M3", 1}, {"F8_E8M0", 1}};
  const auto found = kBytes.find(dtype);
  if (found == kBytes.end()) fail("its type is ", dtype, ", which tileq does not read");
  return found->second;
}

std::string bracketed(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += concat(text.empty() ? "" : ", ", size == -1 ? "any" : std::to_string(size));
  }
  return concat('[', text, ']');
}

}  // namespace

const Part& Part::expect_shape(const std::vector<int64_t>& wanted) const {
  const auto agree = [](int64_t size, int64_t other) { return other == -1 || size == other; };
  if (!std::ranges::equal(shape, wanted, agree)) {
    refuse("its shape is ", bracketed(shape), ", but the rest of its module calls for ",
           bracketed(wanted), "; the checkpoint is damaged, or in another layout than it says");
  }
  return *this;
}

const Part& Part::expect_integers() const {
  if (dtype[0] != 'I' && dtype[0] != 'U') refuse("its type is ", dtype, ", not an integer type");
  return *this;
}

Element Part::float_type() const {
  const Format* format = find_format(dtype);
  if (format == nullptr || format->is_quantized())
    refuse("its type is ", dtype, ", not F16, BF16 or F32");
  return format->element;
}

std::vector<int64_t> Part::integers() const {
  if (dtype != "I32" && dtype != "I64") refuse("its type is ", dtype, ", not I32 or I64");
  if (count() > kMaxRowWeights) refuse("its length is above the limit of ", kMaxRowWeights);
  std::vector<int64_t> values(count());
  for (int64_t i = 0; i < count(); ++i) {
    values[i] = element_bytes == 4 ? load_as<int32_t>(at(i)) : load_as<int64_t>(at(i));
  }
  release();
  return values;
}

std::vector<uint8_t> Part::take(int64_t first, int64_t count) const {
  std::vector<uint8_t> copy(count * element_bytes);
  file->take(offset + first * element_bytes, std::ssize(copy), copy.data());
  return copy;
}

std::optional<Part> ModuleParts::take_if_there(const std::string& name) {
  auto entry = stored_.extract(concat(module_, '.', name));
  if (entry.empty()) return {};
  Part part{std::move(entry.mapped()), std::move(entry.key())};
  concerning("tensor " + part.name, [&] {
    part.element_bytes = bytes_of(part.dtype);
    int64_t bytes = part.element_bytes;
    for (const int64_t size : part.shape) {
      if (size < 1) fail("its shape is ", bracketed(part.shape), ", but sizes must be positive");
      bytes = checked_product(bytes, size);
    }
    if (bytes != part.bytes) fail("it has ", part.bytes, " bytes, but its shape needs ", bytes);
  });
  return part;
}

Part ModuleParts::take(const std::string& name) {
  std::optional<Part> part = take_if_there(name);
  if (!part) {
    fail("tensor ", module_, '.', name, " is missing; fetch the whole checkpoint again");
  }
  return std::move(*part);
}

Tensor ModuleParts::tensor(const Format& format, int64_t columns, int64_t rows,
                           Tensor::ReadRows read) const {
  Tensor result{module_ + ".weight", &format, {columns, rows}, std::move(read)};
  check_shape(result);
  return result;
}

Tensor ModuleParts::tensor(const Grouping& grouping, int64_t columns, int64_t rows,
                           std::vector<int32_t> order, std::vector<Part> sources,
                           ReadTerms read) const {
  const Format& format = grouped_format(grouping);
  Tensor result{module_ + ".weight", &format, {columns, rows}, {}, order};
  check_shape(result);
  result.read_rows = [&format, columns, order = std::move(order), sources = std::move(sources),
                      read = std::move(read)](int64_t first, int64_t count, uint8_t* out) {
    // Where rows lie across the file, this many share a cache line.
    constexpr int64_t kRowsAtOnce = 16;
    std::vector<GroupedRow> terms(std::min(count, kRowsAtOnce), GroupedRow(format, columns));
    std::vector<uint8_t> sorted(order.size());
    for (int64_t done = 0; done < count; done += kRowsAtOnce) {
      const auto some = std::span(terms).first(std::min(kRowsAtOnce, count - done));
      read(first + done, some);
      for (GroupedRow& row : some) {
        std::ranges::transform(order, sorted.begin(),
                               [codes = row.codes.data()](int32_t j) { return codes[j]; });
        if (!order.empty()) row.codes.swap(sorted);
        row.write(format, out);
        out += format.row_bytes(columns);
      }
    }
    for (const Part& source : sources) source.release();
  };
  return result;
}

}  // namespace tileq
