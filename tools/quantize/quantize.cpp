#include "tools/quantize/quantize.h"

#include "quants/decode.h"

namespace tileq {

Quantization::Quantization(const ModelData& source, const Recipe& recipe,
                           const EncodeOptions& options)
    : options_(options) {
  result_.metadata = source.metadata;
  result_.files = source.files;
  if (recipe.preset.format != nullptr) {
    result_.metadata.set("general.file_type", Value::u32(recipe.preset.file_type));
    result_.metadata.set("general.quantization_version", Value::u32(2));
  }
  for (const Tensor& tensor : source.tensors()) {
    Conversion& conversion =
        conversions_.emplace_back(Conversion{tensor, choose_type(recipe, source, tensor)});
    result_.add(
        {tensor.name, conversion.type.format, tensor.shape,
         [this, &conversion](int64_t first, int64_t count, uint8_t* out) {
           convert(conversion, first, count, out);
         },
         conversion.type.format == tensor.format ? tensor.column_order : std::vector<int32_t>()});
  }
}

void Quantization::convert(Conversion& conversion, int64_t first, int64_t count, uint8_t* out) {
  const Tensor& source = conversion.source;
  const Format& format = *conversion.type.format;
  const int64_t columns = source.columns();
  if (&format == source.format) {
    source.read_rows(first, count, out);
    source.check_finite({out, static_cast<size_t>(count * source.row_bytes())}, first);
    return;
  }
  const std::vector<float> weights = source.decode(first, count);
  concerning("tensor " + source.name,
             [&] { Encoder(format, columns, options_).encode(weights, out, first); });

  double squared_error = 0;
  double squared_weights = 0;
  std::vector<float> decoded(columns);
  for (int64_t r = 0; r < count; ++r) {
    decode_row(format, out + r * format.row_bytes(columns), decoded);
#pragma omp simd reduction(+ : squared_error, squared_weights)
    for (int64_t j = 0; j < columns; ++j) {
      const double weight = weights[r * columns + j];
      squared_error += (decoded[j] - weight) * (decoded[j] - weight);
      squared_weights += weight * weight;
    }
  }
  const std::lock_guard lock(mutex_);
  conversion.squared_error += squared_error;
  conversion.squared_weights += squared_weights;
}

std::string tensor_role(std::string_view name) {
  if (name.ends_with(".weight")) name.remove_suffix(std::string_view(".weight").size());
  if (name.starts_with("blk.")) name.remove_prefix(name.find('.', 4) + 1);
  return std::string(name);
}

}  // namespace tileq
