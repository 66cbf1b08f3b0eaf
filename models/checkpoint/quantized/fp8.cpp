// FP8: a byte for each weight, in E4M3, times the scale of its block. A block may also be a row, or
// the whole matrix. No GGUF type has such bytes, so they are decoded to F32 as they are read.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/arithmetic.h"
#include "models/checkpoint/quantized/module_parts.h"
#include "quants/decode.h"
#include "quants/e4m3.h"

namespace tileq {
namespace {

using BlockShape = QuantizationConfig::BlockShape;

// Stacks of experts have the shorter names. Whatever it is called, it multiplies.
Part take_scales(ModuleParts& parts) {
  for (const char* name : {"weight_scale", "scale_inv", "scale"}) {
    if (std::optional<Part> scales = parts.take_if_there(name)) return *scales;
  }
  return parts.take("weight_scale_inv");
}

// The shapes alone do not give a block's, since the last blocks may be partial.
BlockShape block_shape(const QuantizationConfig& config, const Part& codes, const Part& scales) {
  const int64_t rows = codes.shape[0];
  const int64_t columns = codes.shape[1];
  std::set<BlockShape> fitting;
  for (const BlockShape& block : config.block_shapes) {
    const BlockShape own = {std::min(block[0], rows), std::min(block[1], columns)};
    if (scales.shape == std::vector{ceil_div(rows, own[0]), ceil_div(columns, own[1])})
      fitting.insert(own);
  }
  if (fitting.size() == 1) return *fitting.begin();
  if (fitting.empty()) {
    if (scales.count() == 1) return {rows, columns};
    if (scales.count() == rows && scales.shape[0] == rows) return {1, columns};
    if (scales.shape == std::vector<int64_t>{1, columns}) return {rows, 1};
  }
  scales.refuse("it is ", shape_text(scales.shape), " for weights of ", shape_text(codes.shape),
                ", which ", fitting.empty() ? "no" : "more than one",
                " block size in the config gives; correct the config");
}

// In the stored matrix's terms.
class Fp8Matrix {
 public:
  Fp8Matrix(const Part& codes, const Part& scales, const BlockShape& block)
      : codes_(codes),
        scales_(scales),
        block_(block),
        row_blocks_(ceil_div(codes.shape[1], block[1])),
        has_powers_(scales.dtype == "F8_E8M0" || scales.dtype == "U8"),
        scale_type_(has_powers_ ? Element::kFloat32 : scales.float_type()) {}

  void read_rows(int64_t first, int64_t count, uint8_t* out) const {
    const int64_t columns = codes_.shape[1];
    const std::vector<uint8_t> codes = codes_.take(first * columns, count * columns);
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t left = 0; left < columns; left += block_[1]) {
        const float scale = scale_at(first + r, left);
        const int64_t end = r * columns + std::min(columns, left + block_[1]);
        for (int64_t i = r * columns + left; i < end; ++i)
          store_as(out + i * sizeof(float), kE4m3[codes[i]] * scale);
      }
    }
    scales_.release();
  }

  void read_columns(int64_t first, int64_t count, uint8_t* out) const {
    const int64_t rows = codes_.shape[0];
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t j = 0; j < count; ++j) {
        store_as(out + (j * rows + r) * sizeof(float),
                 kE4m3[codes_.row(r)[first + j]] * scale_at(r, first + j));
      }
    }
    codes_.release();
    scales_.release();
  }

 private:
  float scale_at(int64_t row, int64_t column) const {
    const uint8_t* stored = scales_.at(row / block_[0] * row_blocks_ + column / block_[1]);
    if (!has_powers_) return load_float(scale_type_, stored);
    return *stored == 255 ? NAN : std::ldexp(1.0F, *stored - 127);
  }

  Part codes_;
  Part scales_;
  BlockShape block_;
  int64_t row_blocks_;
  bool has_powers_;  // E8M0, which is an exponent alone.
  Element scale_type_;
};

}  // namespace

Tensor import_fp8(ModuleParts& parts, const QuantizationConfig& config) {
  const Part codes = parts.take("weight").expect_shape({-1, -1});
  const Part scales = take_scales(parts);
  const Fp8Matrix matrix(codes, scales, block_shape(config, codes, scales));
  const bool turns = parts.is_transposed;
  Tensor tensor = parts.tensor(
      format_named("F32"), codes.shape[turns ? 0 : 1], codes.shape[turns ? 1 : 0],
      [matrix, turns](int64_t first, int64_t count, uint8_t* out) {
        turns ? matrix.read_columns(first, count, out) : matrix.read_rows(first, count, out);
      });
  tensor.published_as = "FP8";
  return tensor;
}

}  // namespace tileq
