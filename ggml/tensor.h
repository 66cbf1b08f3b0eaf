#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "quants/format.h"

namespace tileq {

inline constexpr int kMaxRank = 4;
inline constexpr int64_t kMaxRowWeights = 1 << 24;

// Rows that lie one after another in a file. Reading them releases their pages.
struct MappedRows {
  std::shared_ptr<const MappedFile> file;
  int64_t start;
  int64_t stride;

  const uint8_t* row(int64_t index) const { return file->data() + start + index * stride; }
  void populate(int64_t first, int64_t count) const {
    file->populate(start + first * stride, count * stride);
  }
  void release(int64_t first, int64_t count) const {
    file->release(start + first * stride, count * stride);
  }
  void operator()(int64_t first, int64_t count, uint8_t* out) const {
    file->take(start + first * stride, count * stride, out);
  }
};

// Rows in memory that someone else owns.
struct BorrowedRows {
  const uint8_t* start;
  int64_t stride;

  void operator()(int64_t first, int64_t count, uint8_t* out) const {
    std::memcpy(out, start + first * stride, count * stride);
  }
};

// A named array of weights, and a way to get its bytes, wherever they are.
struct Tensor {
  // Writes the bytes of `count` rows. Any thread may call it, for any rows.
  using ReadRows = std::function<void(int64_t first, int64_t count, uint8_t* out)>;

  std::string name;
  const Format* format = nullptr;
  std::vector<int64_t> shape;  // Row length first, as in GGUF.
  ReadRows read_rows;
  // For each stored column, the one that it stands for. Empty unless a grouped tensor had its
  // columns sorted by group. A stack has one such order, or one for each matrix in turn.
  std::vector<int32_t> column_order{};
  // Such as "FP8", if the model is published with these weights in few bits. No better ones exist,
  // so quantizing them does not count as requantizing.
  std::string_view published_as{};

  int64_t columns() const { return shape.empty() ? 1 : shape[0]; }
  int64_t rows() const;
  // How many matrices it is a stack of, such as experts.
  int64_t matrices() const { return shape.size() > 2 ? rows() / shape[1] : 1; }
  int64_t matrix_rows() const { return shape.size() > 1 ? shape[1] : 1; }
  int64_t column_orders() const { return std::ssize(column_order) / columns(); }
  std::span<const int32_t> column_order_of(int64_t matrix) const;
  int64_t weights() const { return rows() * columns(); }
  int64_t row_bytes() const { return format->row_bytes(columns()); }
  int64_t bytes() const { return rows() * row_bytes(); }

  // How many rows to handle at a time when streaming: a few megabytes as floats.
  int64_t rows_per_piece() const { return std::max<int64_t>(1, (1 << 20) / columns()); }

  // Null unless the bytes lie in a file just as they are read.
  const MappedRows* mapped() const { return read_rows.target<MappedRows>(); }
  // The bytes themselves, if they are mapped or borrowed, and otherwise null.
  const uint8_t* in_place() const;

  std::vector<uint8_t> read(int64_t first, int64_t count) const;
  std::vector<uint8_t> read(int64_t first, int64_t count, int threads) const;
  // In the true order of the columns.
  std::vector<float> decode(int64_t first, int64_t count) const;

  // Refuses a foreign format, as decode() does.
  void check_decodable() const;
  // Refuses a row that would decode to NaN or infinity. `stored` is whole rows, from `first`.
  // Those of a foreign format pass.
  void check_finite(std::span<const uint8_t> stored, int64_t first) const;
};

// Refuses a shape that is empty, too large, or not whole blocks of the format, and a column order
// that is no permutation. After that, none of the sizes above can overflow.
void check_shape(const Tensor& tensor);

// All its rows, refusing values that are not finite. Empty for null.
std::vector<float> finite_vector(const Tensor* tensor);

// Such as "4096 x 32000".
std::string shape_text(std::span<const int64_t> shape);

// The same weights as F32, decoded as they are read.
Tensor as_floats(const Tensor& tensor);

// A tensor that owns its bytes.
Tensor tensor_in_memory(std::string name, const Format& format, std::vector<int64_t> shape,
                        std::vector<uint8_t> bytes);
Tensor tensor_in_memory(std::string name, std::vector<int64_t> shape,
                        std::span<const float> values);

}  // namespace tileq
