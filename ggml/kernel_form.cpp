#include "ggml/kernel_form.h"

#include <cstring>

#include "base/arithmetic.h"
#include "ggml/bundles.h"
#include "quants/grouped.h"

namespace tileq {
namespace {

// Padding smaller groups to a slice would take more memory than floats do.
constexpr int kLeastPaddedGroup = 8;

KernelForm padded(const Tensor& matrix) {
  const int64_t group = matrix.format->block_weights;
  Grouping grouping = grouping_of(*matrix.format);
  grouping.group_weights = static_cast<int>(round_up(group, kSliceWeights));
  const auto place = [=](int64_t j) { return j / group * grouping.group_weights + j % group; };

  const Format& format = grouped_format(grouping);
  const int64_t columns = round_up(place(matrix.columns() - 1) + 1, kSliceWeights);
  const int64_t orders = std::max<int64_t>(1, matrix.column_orders());
  std::vector<int32_t> sources(orders * columns, -1);
  for (int64_t m = 0; m < orders; ++m) {
    const std::span<const int32_t> order = matrix.column_order_of(m);
    for (int32_t j = 0; j < matrix.columns(); ++j)
      sources[m * columns + place(j)] = order.empty() ? j : order[j];
  }
  const auto read_rows = [=, &format](int64_t first, int64_t count, uint8_t* out) {
    const std::vector<uint8_t> bytes = matrix.read(first, count);
    GroupedRow from(*matrix.format, matrix.columns());
    GroupedRow to(format, columns);
    for (int64_t r = 0; r < count; ++r) {
      from.read(*matrix.format, &bytes[r * matrix.row_bytes()]);
      for (int64_t j = 0; j < matrix.columns(); j += group) {
        std::copy_n(&from.codes[j], std::min(group, matrix.columns() - j), &to.codes[place(j)]);
      }
      to.scales = from.scales;
      to.zeros = from.zeros;
      to.write(format, out + r * format.row_bytes(columns));
    }
  };
  std::vector<int64_t> shape = matrix.shape;
  shape[0] = columns;
  return {std::move(sources), Tensor{matrix.name, &format, std::move(shape), read_rows}};
}

}  // namespace

void check_matrix(const Tensor& tensor) {
  tensor.check_decodable();
  if (tensor.matrices() != 1) {
    fail("tensor ", tensor.name, " is ", shape_text(tensor.shape), ", but must be one matrix");
  }
}

KernelForm kernel_form(const Tensor& matrix) {
  if (matrix.format->is_interleaved()) return {{}, deinterleaved(matrix)};
  if (matrix.format->has_whole_slices(matrix.columns())) return {matrix.column_order, {}};
  if (matrix.format->block_weights < kLeastPaddedGroup) return {{}, as_floats(matrix)};
  return padded(matrix);
}

}  // namespace tileq
