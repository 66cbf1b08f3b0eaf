#include "pipeline/quantize/quantize.h"

#include <algorithm>

#include "ggml/bundles.h"
#include "pipeline/quantize/interleaving.h"

namespace tileq {
namespace {

Tensor checked_copy(const Tensor& source) {
  const auto read = [source](int64_t first, int64_t count, uint8_t* out) {
    source.read_rows(first, count, out);
    source.check_finite({out, static_cast<size_t>(count * source.row_bytes())}, first);
  };
  return {source.name, source.format, source.shape, read, source.column_order};
}

}  // namespace

EncodeOptions Guidance::applied(EncodeOptions options, int64_t matrix, int64_t columns) const {
  // A graph may view one matrix as a stack, whose parts then share its guidance.
  if (std::ssize(importance) == columns || feedback.size() == 1) matrix = 0;
  if (!importance.empty())
    options.importance = std::span(importance).subspan(matrix * columns, columns);
  options.feedback = feedback.empty() ? nullptr : feedback[matrix].get();
  return options;
}

ErrorSums encode_rows(const Tensor& source, int64_t first, std::span<const float> weights,
                      const Format& format, const Guidance& guidance, const EncodeOptions& options,
                      uint8_t* out) {
  const int64_t columns = source.columns();
  const int64_t matrix_rows = source.matrix_rows();
  ErrorSums sums;
  for (int64_t row = first, end = first + std::ssize(weights) / columns; row < end;) {
    const int64_t matrix = row / matrix_rows;
    const int64_t count = std::min(end, (matrix + 1) * matrix_rows) - row;
    concerning("tensor " + source.name, [&] {
      sums += Encoder(format, columns, guidance.applied(options, matrix, columns))
                  .encode(weights.subspan((row - first) * columns, count * columns),
                          out + (row - first) * format.row_bytes(columns), row);
    });
    row += count;
  }
  return sums;
}

Quantization::Quantization(const ModelData& source, const Recipe& recipe,
                           const EncodeOptions& options)
    : options_(options) {
  result_.metadata = source.metadata;
  result_.files = source.files;
  if (const Format* base = base_type(recipe)) {
    const uint32_t type = base == recipe.preset.format ? recipe.preset.file_type : base->file_type;
    result_.metadata.set("general.file_type", Value::u32(type));
    result_.metadata.set("general.quantization_version", Value::u32(2));
    result_.metadata.erase(kPlainFileTypeKey);
  }
  for (const Tensor& tensor : source.tensors()) {
    Conversion& conversion =
        conversions_.emplace_back(Conversion{{}, tensor, choose_type(recipe, source, tensor)});
    result_.add(converted(conversion));
  }
  if (!recipe.repacked.empty()) relabel_repacked(result_, result_.metadata);
}

Tensor Quantization::converted(Conversion& conversion) {
  const Tensor& source = conversion.source;
  const Format& format = *conversion.type.format;
  if (&format == source.format) return checked_copy(source);
  if (conversion.is_lossless()) return interleaved(checked_copy(deinterleaved(source)), format);
  const Format& plain = plain_rows(format);
  const auto encode = [&, this](int64_t first, int64_t count, uint8_t* out) {
    const ErrorSums sums = encode_rows(source, first, source.decode(first, count), plain,
                                       conversion.guidance, options_, out);
    const std::lock_guard lock(mutex_);
    conversion += sums;
  };
  return interleaved({source.name, &plain, source.shape, encode}, format);
}

std::string tensor_role(std::string_view name) {
  if (name.ends_with(".weight")) name.remove_suffix(std::string_view(".weight").size());
  if (name.starts_with("blk.")) name.remove_prefix(name.find('.', 4) + 1);
  return std::string(name);
}

}  // namespace tileq
