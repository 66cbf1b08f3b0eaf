#include "models/checkpoint/columns.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace tileq {
namespace {

Tensor with_moved_bytes(const Tensor& matrix, const std::vector<int64_t>& sources) {
  Tensor moved = matrix;
  moved.read_rows = [matrix, sources](int64_t first, int64_t count, uint8_t* out) {
    const int64_t stride = matrix.row_bytes();
    const int64_t piece = stride / std::ssize(sources);
    const std::vector<uint8_t> bytes = matrix.read(first, count);
    for (int64_t row = 0; row < count; ++row) {
      for (const int64_t source : sources)
        out = std::copy_n(&bytes[row * stride + source * piece], piece, out);
    }
  };
  return moved;
}

Tensor with_renamed_columns(Tensor matrix, const std::vector<int64_t>& sources) {
  const int64_t piece = matrix.columns() / std::ssize(sources);
  std::vector<int64_t> targets(sources.size());
  for (int64_t p = 0; p < std::ssize(sources); ++p) targets[sources[p]] = p;
  std::vector<int32_t>& order = matrix.column_order;
  if (order.empty()) {
    order.resize(matrix.columns());
    std::iota(order.begin(), order.end(), 0);
  }
  for (int32_t& column : order)
    column = static_cast<int32_t>(targets[column / piece] * piece + column % piece);
  return matrix;
}

}  // namespace

Tensor with_column_pieces(const Tensor& matrix, const std::vector<int64_t>& sources) {
  const int64_t pieces = std::ssize(sources);
  if (matrix.columns() % pieces != 0)
    fail("its ", matrix.columns(), " columns are not ", pieces, " equal parts");
  if (std::ranges::is_sorted(sources)) return matrix;
  const Format& format = *matrix.format;
  if (matrix.columns() / pieces % format.block_weights == 0 && format.row_header_bytes() == 0 &&
      matrix.column_order.empty()) {
    return with_moved_bytes(matrix, sources);
  }
  return format.is_grouped() ? with_renamed_columns(matrix, sources)
                             : with_moved_bytes(as_floats(matrix), sources);
}

}  // namespace tileq
