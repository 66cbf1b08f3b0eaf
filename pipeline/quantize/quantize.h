#pragma once

#include <deque>
#include <mutex>

#include "ggml/model_data.h"
#include "pipeline/quantize/recipe.h"
#include "quants/encode.h"
#include "quants/interleaved.h"

namespace tileq {

// What is known about the inputs of each matrix in a tensor. Either may be empty.
struct Guidance {
  std::vector<float> importance{};  // For each column.
  std::vector<std::shared_ptr<const Feedback>>
      feedback{};  // Where it is not null, it counts instead.

  EncodeOptions applied(EncodeOptions options, int64_t matrix, int64_t columns) const;
};

// Encodes `weights`, which are rows of `source` from `first`.
ErrorSums encode_rows(const Tensor& source, int64_t first, std::span<const float> weights,
                      const Format& format, const Guidance& guidance, const EncodeOptions& options,
                      uint8_t* out);

// One tensor's conversion. The sums cover the rows that have been read.
struct Conversion : ErrorSums {
  Tensor source;
  TypeChoice type;
  Guidance guidance{};

  bool is_lossless() const { return hold_same_numbers(*type.format, *source.format); }
  bool is_fitted() const { return type.format->is_coded() && !is_lossless(); }
};

// A model as a recipe would leave it. Types are settled at once, but rows are encoded only as they
// are read, so writing result() streams.
class Quantization {
 public:
  Quantization(const ModelData& source, const Recipe& recipe, const EncodeOptions& options);

  // Its tensors point into this object, and are in the order of the conversions.
  const ModelData& result() const { return result_; }
  Metadata& metadata() { return result_.metadata; }
  const std::deque<Conversion>& conversions() const { return conversions_; }
  std::deque<Conversion>& conversions() { return conversions_; }
  const EncodeOptions& options() const { return options_; }

 private:
  Tensor converted(Conversion& conversion);

  EncodeOptions options_;
  ModelData result_;
  std::deque<Conversion> conversions_;
  std::mutex mutex_;
};

// The name without its layer and its ".weight", such as "attn_q".
std::string tensor_role(std::string_view name);

}  // namespace tileq
