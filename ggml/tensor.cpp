#include "ggml/tensor.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/parallel.h"
#include "ggml/bundles.h"
#include "quants/decode.h"
#include "quants/interleaved.h"

namespace tileq {
namespace {

bool is_permutation(std::span<const int32_t> order) {
  std::vector<uint8_t> seen(order.size());
  return std::ranges::all_of(order, [&](int32_t column) {
    return column >= 0 && column < std::ssize(seen) && seen[column]++ == 0;
  });
}

void check_column_order(const Tensor& tensor) {
  if (tensor.column_order.empty()) return;
  if (!tensor.format->is_grouped()) fail("a ", tensor.format->name, " tensor has no column order");
  const int64_t columns = tensor.columns();
  const int64_t entries = std::ssize(tensor.column_order);
  bool is_sound = entries == columns || entries == columns * tensor.matrices();
  for (int64_t m = 0; is_sound && m < tensor.column_orders(); ++m)
    is_sound = is_permutation(tensor.column_order_of(m));
  if (!is_sound) fail("its column order does not name each of its ", columns, " columns once");
}

}  // namespace

int64_t Tensor::rows() const {
  int64_t count = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) count *= shape[axis];
  return count;
}

std::span<const int32_t> Tensor::column_order_of(int64_t matrix) const {
  if (column_orders() <= 1) return column_order;
  return std::span(column_order).subspan(matrix * columns(), columns());
}

const uint8_t* Tensor::in_place() const {
  if (const auto* borrowed = read_rows.target<BorrowedRows>()) return borrowed->start;
  return mapped() == nullptr ? nullptr : mapped()->row(0);
}

std::vector<uint8_t> Tensor::read(int64_t first, int64_t count) const {
  std::vector<uint8_t> result(count * row_bytes());
  read_rows(first, count, result.data());
  return result;
}

std::vector<uint8_t> Tensor::read(int64_t first, int64_t count, int threads) const {
  // Small enough parts to keep every thread busy, and whole vectors of rows for an encoder.
  constexpr int64_t kPartsPerThread = 16;
  const int64_t part = std::min(round_up(rows_per_piece(), bundle_rows(*format)),
                                round_up(ceil_div(count, threads * kPartsPerThread), 16));
  std::vector<uint8_t> stored(count * row_bytes());
  parallel_for(threads, ceil_div(count, part), [&](int64_t i) {
    read_rows(first + i * part, std::min(part, count - i * part), &stored[i * part * row_bytes()]);
  });
  return stored;
}

void Tensor::check_decodable() const {
  if (format->is_foreign)
    fail("tensor ", name, " is ", format->name, ", which tileq cannot decode");
  check_whole_bundles(*this);
}

std::vector<float> Tensor::decode(int64_t first, int64_t count) const {
  check_decodable();
  if (format->is_interleaved()) return deinterleaved(*this).decode(first, count);
  const std::vector<uint8_t> stored = read(first, count);
  std::vector<float> result(count * columns());
  std::vector<float> sorted(column_order_of(0).size());
  for (int64_t r = 0; r < count; ++r) {
    const auto row = std::span(result).subspan(r * columns(), columns());
    decode_row(*format, &stored[r * row_bytes()], sorted.empty() ? row : sorted);
    const std::span<const int32_t> order = column_order_of((first + r) / matrix_rows());
    for (size_t j = 0; j < sorted.size(); ++j) row[order[j]] = sorted[j];
  }
  return result;
}

void Tensor::check_finite(std::span<const uint8_t> stored, int64_t first) const {
  if (format->is_foreign || !has_whole_bundles(*this)) return;
  if (format->is_interleaved()) {
    // The bytes may be part of a bundle, so the rows are read again.
    const Tensor plain = deinterleaved(*this);
    return plain.check_finite(plain.read(first, std::ssize(stored) / row_bytes()), first);
  }
  for (int64_t r = 0; r < std::ssize(stored) / row_bytes(); ++r) {
    if (!is_finite(*format, &stored[r * row_bytes()], columns())) {
      fail("tensor ", name, ": row ", first + r, " holds a NaN or infinite ",
           format->is_coded() ? "scale" : "weight");
    }
  }
}

void check_shape(const Tensor& tensor) {
  concerning("tensor " + tensor.name, [&] {
    if (tensor.shape.size() > kMaxRank) {
      fail("its rank is ", tensor.shape.size(), ", above the limit of ", kMaxRank);
    }
    int64_t weights = 1;
    for (const int64_t size : tensor.shape) {
      if (size <= 0) {
        fail("its shape is ", shape_text(tensor.shape), ", but sizes must be positive");
      }
      weights = checked_product(weights, size);
    }
    if (tensor.columns() > kMaxRowWeights) {
      fail("its rows are ", tensor.columns(), " long, above the limit of ", kMaxRowWeights);
    }
    if (!tensor.format->fits(tensor.columns())) {
      fail("its rows are ", tensor.columns(), " long, but ", tensor.format->name,
           " needs a multiple of ", tensor.format->block_weights);
    }
    check_column_order(tensor);
  });
}

std::vector<float> finite_vector(const Tensor* tensor) {
  if (tensor == nullptr) return {};
  tensor->check_finite(tensor->read(0, tensor->rows()), 0);
  return tensor->decode(0, tensor->rows());
}

std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += concat(text.empty() ? "" : " x ", size);
  return text.empty() ? "1" : text;
}

Tensor as_floats(const Tensor& tensor) {
  return {tensor.name,
          &format_named("F32"),
          tensor.shape,
          [tensor](int64_t first, int64_t count, uint8_t* out) {
            const std::vector<float> weights = tensor.decode(first, count);
            std::memcpy(out, weights.data(), weights.size() * sizeof(float));
          },
          {},
          tensor.published_as};
}

Tensor tensor_in_memory(std::string name, const Format& format, std::vector<int64_t> shape,
                        std::vector<uint8_t> bytes) {
  Tensor tensor{std::move(name), &format, std::move(shape), {}};
  check_shape(tensor);
  if (std::ssize(bytes) != tensor.bytes()) {
    fail("tensor ", tensor.name, " needs ", tensor.bytes(), " bytes, not ", bytes.size());
  }
  tensor.read_rows = [held = std::make_shared<std::vector<uint8_t>>(std::move(bytes)),
                      stride = tensor.row_bytes()](int64_t first, int64_t count, uint8_t* out) {
    std::memcpy(out, held->data() + first * stride, count * stride);
  };
  return tensor;
}

Tensor tensor_in_memory(std::string name, std::vector<int64_t> shape,
                        std::span<const float> values) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  return tensor_in_memory(std::move(name), format_named("F32"), std::move(shape),
                          {bytes, bytes + values.size_bytes()});
}

}  // namespace tileq
