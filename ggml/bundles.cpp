#include "ggml/bundles.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "quants/interleaved.h"

namespace tileq {
namespace {

using ConvertBundles = void (*)(const Format&, int64_t, std::span<const uint8_t>, uint8_t*);

Tensor::ReadRows converting(const Tensor& source, const Format& format, ConvertBundles convert) {
  return [source, &format, convert](int64_t first, int64_t count, uint8_t* out) {
    const int64_t bundle = bundle_rows(format);
    const int64_t start = first / bundle * bundle;
    const int64_t rows = round_up(first + count, bundle) - start;
    const std::vector<uint8_t> bytes = source.read(start, rows);
    if (rows == count) return convert(format, source.columns(), bytes, out);
    std::vector<uint8_t> whole(bytes.size());
    convert(format, source.columns(), bytes, whole.data());
    std::copy_n(&whole[(first - start) * source.row_bytes()], count * source.row_bytes(), out);
  };
}

}  // namespace

bool has_whole_bundles(const Tensor& tensor) {
  return tensor.matrix_rows() % bundle_rows(*tensor.format) == 0;
}

void check_whole_bundles(const Tensor& tensor) {
  if (has_whole_bundles(tensor)) return;
  fail("tensor ", tensor.name, " has ", tensor.matrix_rows(), " rows",
       tensor.matrices() > 1 ? " in each matrix" : "", ", but ", tensor.format->name,
       " needs a multiple of ", bundle_rows(*tensor.format));
}

Tensor deinterleaved(const Tensor& tensor) {
  if (!tensor.format->is_interleaved()) return tensor;
  check_whole_bundles(tensor);
  Tensor plain = tensor;
  plain.format = &plain_rows(*tensor.format);
  plain.read_rows = converting(tensor, *tensor.format, deinterleave);
  return plain;
}

Tensor interleaved(const Tensor& plain, const Format& format) {
  if (!format.is_interleaved()) return plain;
  Tensor tensor = plain;
  tensor.format = &format;
  check_whole_bundles(tensor);
  tensor.read_rows = converting(plain, format, interleave);
  return tensor;
}

}  // namespace tileq
