#pragma once

#include <deque>
#include <mutex>

#include "ggml/model_data.h"
#include "quants/encode.h"
#include "tools/quantize/recipe.h"

namespace tileq {

// One tensor's conversion. The sums cover the rows that have been read.
struct Conversion {
  Tensor source;
  TypeChoice type;
  double squared_error = 0;
  double squared_weights = 0;
};

// A model as a recipe would leave it. Types are settled at once, but rows are encoded only as they
// are read, so writing result() streams.
class Quantization {
 public:
  Quantization(const ModelData& source, const Recipe& recipe, const EncodeOptions& options);

  // Its tensors point into this object.
  const ModelData& result() const { return result_; }
  const std::deque<Conversion>& conversions() const { return conversions_; }

 private:
  void convert(Conversion& conversion, int64_t first, int64_t count, uint8_t* out);

  EncodeOptions options_;
  ModelData result_;
  std::deque<Conversion> conversions_;
  std::mutex mutex_;
};

// The name without its layer and its ".weight", such as "attn_q".
std::string tensor_role(std::string_view name);

}  // namespace tileq
